// Cross-entropy over a large vocabulary.
#pragma once
#include "functions.cuh"

// A block takes one row of logits. It writes the row's loss and, with `GRADIENT`, replaces the row
// by the loss's gradient. Few blocks run at once, so the second reading finds the row in the cache.
//
// Rows are aligned, and `width` is `classes` with padding to a multiple of `N`, which becomes zero.
template <class T, int BLOCK, bool GRADIENT, bool WEIGHTED> struct SoftmaxLoss {
    static constexpr int THREADS = BLOCK, MIN_BLOCKS = 2, N = 16 / sizeof(T), IN_FLIGHT = 4;
    Matrix<T> logits;
    const i32* labels;
    // Each row's factor, which is read only if `WEIGHTED`. A row with zero has no loss, whatever it holds.
    const float* weights;
    float* losses;
    i64 classes, width;

    // Calls `visit` with each of this thread's columns and their logits, where padding is −∞.
    template <class Visit> DEVICE void each_vector(const T* row, Visit visit) const {
        for (int first = threadIdx.x * N; first < int(width); first += IN_FLIGHT * THREADS * N) {
            Pack<T, N> stored[IN_FLIGHT] = {};
            UNROLL for (int k = 0; k < IN_FLIGHT; k++) {
                if (first + k * THREADS * N < int(width)) stored[k] = fetch<N>(row + first + k * THREADS * N);
            }
            UNROLL for (int k = 0; k < IN_FLIGHT; k++) {
                int column = first + k * THREADS * N;
                if (column >= int(width)) break;
                Floats<N> values = widen(stored[k]);
                if (column + N > int(classes)) {
                    UNROLL for (int i = 0; i < N; i++) values[i] = column + i < int(classes) ? values[i] : -infinity();
                }
                visit(column, values);
            }
        }
    }

    template <class Function> DEVICE float over_block(float value, float neutral) const {
        __shared__ float of_warps[THREADS / WARP];
        value = over_warp<Function>(value);
        if (threadIdx.x % WARP == 0) of_warps[threadIdx.x / WARP] = value;
        __syncthreads();
        return over_warp<Function>(threadIdx.x % WARP < THREADS / WARP ? of_warps[threadIdx.x % WARP] : neutral);
    }

    DEVICE void run() const {
        // The last rows were written last, and the first are read first.
        i64 index = gridDim.x - 1 - blockIdx.x;
        T* row = logits.at(index, 0);
        float weight = WEIGHTED ? weights[index] : 1.0f;
        if (weight == 0.0f) {
            if (threadIdx.x == 0) losses[index] = 0.0f;
            if (GRADIENT) each_vector(row, [&](int column, const Floats<N>&) { store(row + column, splat<N>(0.0f)); });
            return;
        }
        // A label that the program computes is only reported after the run, so it may be no class.
        int label = u32(labels[index]) < u32(classes) ? labels[index] : 0;
        float chosen = threadIdx.x == 0 ? widen(row[label]) : 0.0f;

        // Finite, so that a thread which sees only −∞ subtracts no infinity from another.
        float largest = -3e38f, sum = 0.0f;
        each_vector(row, [&](int, const Floats<N>& values) {
            float before = largest;
            UNROLL for (int i = 0; i < N; i++) largest = fmaxf(largest, values[i]);
            sum *= quick_exp2((before - largest) * LOG2_E);
            UNROLL for (int i = 0; i < N; i++) sum += quick_exp2((values[i] - largest) * LOG2_E);
        });
        float top = over_block<Max>(largest, largest);
        float total = over_block<Add>(sum * quick_exp2((largest - top) * LOG2_E), 0.0f);
        if (threadIdx.x == 0) losses[index] = weight * (logf(total) + (top - chosen));

        if constexpr (GRADIENT) {
            float share = weight / total;
            each_vector(row, [&](int column, Floats<N> values) {
                UNROLL for (int i = 0; i < N; i++) values[i] = quick_exp2((values[i] - top) * LOG2_E) * share;
                if (u32(label - column) < N) {
                    UNROLL for (int i = 0; i < N; i++) values[i] -= column + i == label ? weight : 0.0f;
                }
                store(row + column, values);
            });
        }
    }
};
