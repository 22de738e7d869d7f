// Adds rows `[tables, count, columns]` into `[tables, rows, columns]` at their ids. Each sum is made by
// one thread in the order of the ids, with no atomics. An id that a table lacks is dropped.
#pragma once
#include "prelude.cuh"

template <class T> struct Scatter {
    Matrix<const T> added;
    const i32* ids;
    Matrix<float> result;
    i64 tables, count, rows, columns, first_id;

    // The table's row for the id at `index` of all ids, or -1.
    DEVICE i32 row_of(i64 index) const {
        i64 row = ids[index] - first_id;
        return u64(row) < u64(rows) ? i32(row) : -1;
    }
};

// For many tables with few ids each. A thread owns one column of one table, which starts as zeros.
template <class T> struct ScatterByColumn : Scatter<T> {
    static constexpr int THREADS = 256, MIN_BLOCKS = 4;

    DEVICE void run() const {
        i64 thread = i64(blockIdx.x) * THREADS + threadIdx.x;
        i64 table = thread / this->columns, column = thread % this->columns;
        if (table >= this->tables) return;
        for (i64 index = table * this->count; index < (table + 1) * this->count; index++) {
            i32 row = this->row_of(index);
            if (row >= 0) *this->result.at(table * this->rows + row, column) += widen(*this->added.at(index, column));
        }
    }
};

// For many ids, as in an embedding's gradient. A block owns `OWNED` rows of a table, and a thread one
// column of them. The rows are dealt out like cards, because a vocabulary keeps its most frequent
// tokens together. The block looks through all ids for its own, a batch at a time.
template <class T> struct ScatterByRow : Scatter<T> {
    static constexpr int THREADS = 256, MIN_BLOCKS = 4, OWNED = 32, WARPS = THREADS / WARP;
    // The ids that a thread looks at in a batch, and the rows that it loads at once.
    static constexpr int LOOKS = 8, IN_FLIGHT = 8;

    DEVICE void run() const {
        __shared__ float sums[OWNED][THREADS];
        // For each warp, the ids that it found, each as its place in the batch and its row.
        __shared__ u16 found[WARPS][LOOKS * WARP];
        __shared__ int counts[WARPS];
        int warp = threadIdx.x / WARP, lane = threadIdx.x % WARP;
        i64 column = i64(blockIdx.y) * THREADS + threadIdx.x;
        i64 table = blockIdx.z, end = (table + 1) * this->count;
        bool works = column < this->columns;
        // The grid's width is a power of two.
        int shift = __ffs(gridDim.x) - 1;
        for (int row = 0; row < OWNED; row++) sums[row][threadIdx.x] = 0.0f;

        for (i64 batch = table * this->count; batch < end; batch += LOOKS * THREADS) {
            int first = warp * LOOKS * WARP + lane, count = 0;
            i32 seen[LOOKS];
            UNROLL for (int k = 0; k < LOOKS; k++) seen[k] = batch + first + k * WARP < end ? this->row_of(batch + first + k * WARP) : -1;
            UNROLL for (int k = 0; k < LOOKS; k++) {
                bool is_own = seen[k] >= 0 && (seen[k] & (gridDim.x - 1)) == blockIdx.x;
                u32 finders = __ballot_sync(WHOLE_WARP, is_own);
                if (is_own) found[warp][count + __popc(finders & ((1u << lane) - 1))] = (first + k * WARP) * OWNED + (seen[k] >> shift);
                count += __popc(finders);
            }
            if (lane == 0) counts[warp] = count;
            __syncthreads();
            for (int finder = 0; finder < WARPS && works; finder++) {
                add(found[finder], counts[finder], this->added.at(batch, column), sums);
            }
            __syncthreads();
        }
        for (i64 row = blockIdx.x; row < this->rows && works; row += gridDim.x) {
            *this->result.at(table * this->rows + row, column) = sums[row >> shift][threadIdx.x];
        }
    }

    DEVICE void add(const u16* found, int count, const T* first, float (*sums)[THREADS]) const {
        for (int at = 0; at < count; at += IN_FLIGHT) {
            T terms[IN_FLIGHT];
            UNROLL for (int k = 0; k < IN_FLIGHT; k++) terms[k] = first[found[min(at + k, count - 1)] / OWNED * this->added.pitch];
            UNROLL for (int k = 0; k < IN_FLIGHT; k++) {
                if (at + k < count) sums[found[at + k] % OWNED][threadIdx.x] += widen(terms[k]);
            }
        }
    }
};
