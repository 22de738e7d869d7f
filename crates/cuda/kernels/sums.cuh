// The stages that sum over the rows. Each block writes its piece's part, and a second launch joins
// the parts in a fixed order: there are no atomics, so every run gives the same bits.
#pragma once
#include "rows.cuh"

// The parts of `COUNT` results for each channel: `[pieces, COUNT, channels]`.
template <int COUNT> struct Parts {
    float* first;

    DEVICE float& at(i64 piece, int which, i64 column, i64 columns) const {
        return first[(piece * COUNT + which) * columns + column];
    }

    // Sums the threads' `values` down the block, into its part of result `which`.
    template <int N> DEVICE void sum(int which, const Floats<N>& values, const Tile& tile) const {
        __shared__ Floats<N> all[ROWS_THREADS];
        __syncthreads();
        all[threadIdx.x] = values;
        __syncthreads();
        for (int at = threadIdx.x; at < tile.across * N && tile.first_column + at < tile.columns; at += ROWS_THREADS) {
            float total = 0.0f;
            for (int row = 0; row < tile.down; row++) total += all[row * tile.across + at / N][at % N];
            this->at(blockIdx.y, which, tile.first_column + at, tile.columns) = total;
        }
    }
};

template <int N> struct Sum : Link {
    Parts<1> parts;

    DEVICE auto start(i64 column) const { return splat<N>(0.0f); }
    APPLY { EACH_LANE kept[i] += v[i]; }
    FINISH { parts.sum(0, kept, tile); }
};

template <int N, class T> struct CenteredSums : Reading<N, T> {
    Vector mean;
    Parts<2> parts;

    struct Sums {
        Floats<N> mean, plain, centered;
    };

    DEVICE Sums start(i64 column) const { return {mean.at<N>(column), splat<N>(0.0f), splat<N>(0.0f)}; }
    APPLY {
        EACH_LANE {
            kept.plain[i] += v[i];
            kept.centered[i] = fmaf(v[i], widen(fetched[i]) - kept.mean[i], kept.centered[i]);
        }
    }
    FINISH {
        parts.sum(0, kept.plain, tile);
        parts.sum(1, kept.centered, tile);
    }
};

// Some values as their count, their mean, and the sum of their squared distances from it.
struct Spread {
    float count, mean, squares;

    DEVICE void include(const Spread& other) {
        float all = count + other.count, distance = other.mean - mean;
        float share = other.count == all ? 1.0f : __fdividef(other.count, all);
        mean = fmaf(distance, share, mean);
        squares += fmaf(distance * count, distance * share, other.squares);
        count = all;
    }
};

// A thread measures from the first value that it sees, so that a large mean cancels nothing.
template <int N> struct Moments : Link {
    Parts<3> parts;

    struct Sums {
        float count;
        Floats<N> pivot, plain, squares;
    };

    DEVICE Sums start(i64 column) const { return {0.0f, splat<N>(0.0f), splat<N>(0.0f), splat<N>(0.0f)}; }
    APPLY {
        if (kept.count == 0.0f) kept.pivot = v;
        kept.count += 1.0f;
        EACH_LANE {
            float distance = v[i] - kept.pivot[i];
            kept.plain[i] += distance;
            kept.squares[i] = fmaf(distance, distance, kept.squares[i]);
        }
    }
    FINISH {
        __shared__ float counts[ROWS_THREADS];
        __shared__ Floats<N> means[ROWS_THREADS], squares[ROWS_THREADS];
        float share = 1.0f / fmaxf(kept.count, 1.0f);
        __syncthreads();
        counts[threadIdx.x] = kept.count;
        EACH_LANE {
            means[threadIdx.x][i] = fmaf(kept.plain[i], share, kept.pivot[i]);
            squares[threadIdx.x][i] = maximum(fmaf(-kept.plain[i] * share, kept.plain[i], kept.squares[i]), 0.0f);
        }
        __syncthreads();
        for (int at = threadIdx.x; at < tile.across * N && tile.first_column + at < tile.columns; at += ROWS_THREADS) {
            Spread spread{};
            for (int thread = at / N; thread < tile.down * tile.across; thread += tile.across) {
                if (counts[thread] > 0.0f) spread.include({counts[thread], means[thread][at % N], squares[thread][at % N]});
            }
            i64 column = tile.first_column + at;
            parts.at(blockIdx.y, 0, column, tile.columns) = spread.count;
            parts.at(blockIdx.y, 1, column, tile.columns) = spread.mean;
            parts.at(blockIdx.y, 2, column, tile.columns) = spread.squares;
        }
    }
};

// A warp joins the parts of each channel. They are few, and fresh in the cache.
template <int COUNT> struct Joining {
    static constexpr int THREADS = 256, MIN_BLOCKS = 1, IN_FLIGHT = 4;
    Parts<COUNT> parts;
    i64 pieces, columns;

    DEVICE i64 column() const { return i64(blockIdx.x) * (THREADS / WARP) + threadIdx.x / WARP; }

    // Calls `visit` with the numbers of each of this lane's pieces, and perhaps with zeros.
    template <class Visit> DEVICE void each_piece(Visit visit) const {
        for (i64 piece = threadIdx.x % WARP; piece < pieces; piece += IN_FLIGHT * WARP) {
            float numbers[IN_FLIGHT][COUNT];
            UNROLL for (int k = 0; k < IN_FLIGHT; k++) {
                UNROLL for (int which = 0; which < COUNT; which++) {
                    i64 own = piece + k * WARP;
                    numbers[k][which] = own < pieces ? parts.at(own, which, column(), columns) : 0.0f;
                }
            }
            UNROLL for (int k = 0; k < IN_FLIGHT; k++) visit(numbers[k]);
        }
    }
};

template <int COUNT> struct JoinSums : Joining<COUNT> {
    float* results[COUNT];

    DEVICE void run() const {
        if (this->column() >= this->columns) return;
        float totals[COUNT] = {};
        this->each_piece([&](const float* numbers) {
            UNROLL for (int which = 0; which < COUNT; which++) totals[which] += numbers[which];
        });
        UNROLL for (int which = 0; which < COUNT; which++) {
            float total = over_warp<Add>(totals[which]);
            if (threadIdx.x % WARP == 0) results[which][this->column()] = total;
        }
    }
};

struct JoinMoments : Joining<3> {
    float *mean, *variance;

    DEVICE void run() const {
        if (column() >= columns) return;
        Spread spread{};
        each_piece([&](const float* numbers) {
            if (numbers[0] > 0.0f) spread.include({numbers[0], numbers[1], numbers[2]});
        });
        UNROLL for (int distance = 1; distance < WARP; distance *= 2) {
            auto other = [&](float own) { return __shfl_xor_sync(WHOLE_WARP, own, distance); };
            Spread theirs{other(spread.count), other(spread.mean), other(spread.squares)};
            if (theirs.count > 0.0f) spread.include(theirs);
        }
        if (threadIdx.x % WARP == 0) {
            mean[column()] = spread.mean;
            variance[column()] = spread.squares / spread.count;
        }
    }
};
