// An embedding's gradient, summed in the order of the tokens, with no atomics.
#pragma once
#include "prelude.cuh"

// A block owns `OWNED` rows of the table, and a thread one column of them. The rows are dealt out
// like cards, because a vocabulary keeps its most frequent tokens together. The block looks through
// all ids for its own, a batch at a time.
template <class T> struct LookupGradient {
    static constexpr int THREADS = 256, MIN_BLOCKS = 4, OWNED = 32, WARPS = THREADS / WARP;
    // The ids that a thread looks at in a batch, and the rows that it loads at once.
    static constexpr int LOOKS = 8, IN_FLIGHT = 8;
    Matrix<const T> dy;
    const i32* ids;
    Matrix<float> table;
    i64 tokens, rows, columns, first_id;

    DEVICE void run() const {
        __shared__ float sums[OWNED][THREADS];
        // For each warp, the tokens that it found, each as its place in the batch and its row.
        __shared__ u16 found[WARPS][LOOKS * WARP];
        __shared__ int counts[WARPS];
        int warp = threadIdx.x / WARP, lane = threadIdx.x % WARP;
        i64 column = i64(blockIdx.y) * THREADS + threadIdx.x;
        // The grid's width is a power of two.
        int shift = __ffs(gridDim.x) - 1;
        for (int row = 0; row < OWNED; row++) sums[row][threadIdx.x] = 0.0f;

        for (i64 batch = 0; batch < tokens; batch += LOOKS * THREADS) {
            int first = warp * LOOKS * WARP + lane, count = 0;
            i32 seen[LOOKS];
            UNROLL for (int k = 0; k < LOOKS; k++) seen[k] = batch + first + k * WARP < tokens ? ids[batch + first + k * WARP] - i32(first_id) : -1;
            UNROLL for (int k = 0; k < LOOKS; k++) {
                bool is_own = seen[k] >= 0 && seen[k] < rows && (seen[k] & (gridDim.x - 1)) == blockIdx.x;
                u32 finders = __ballot_sync(WHOLE_WARP, is_own);
                if (is_own) found[warp][count + __popc(finders & ((1u << lane) - 1))] = (first + k * WARP) * OWNED + (seen[k] >> shift);
                count += __popc(finders);
            }
            if (lane == 0) counts[warp] = count;
            __syncthreads();
            for (int finder = 0; finder < WARPS && column < columns; finder++) {
                add(found[finder], counts[finder], dy.at(batch, column), sums);
            }
            __syncthreads();
        }
        for (i64 row = blockIdx.x; row < rows && column < columns; row += gridDim.x) {
            *table.at(row, column) = sums[row >> shift][threadIdx.x];
        }
    }

    DEVICE void add(const u16* found, int count, const T* first, float (*sums)[THREADS]) const {
        for (int at = 0; at < count; at += IN_FLIGHT) {
            T terms[IN_FLIGHT];
            UNROLL for (int k = 0; k < IN_FLIGHT; k++) terms[k] = first[found[min(at + k, count - 1)] / OWNED * dy.pitch];
            UNROLL for (int k = 0; k < IN_FLIGHT; k++) {
                if (at + k < count) sums[found[at + k] % OWNED][threadIdx.x] += widen(terms[k]);
            }
        }
    }
};
