// One pass over rows of channels: a head makes the values, and each stage of an epilogue takes them
// in turn, in registers.
//
// A thread keeps `N` neighbouring channels and walks down the rows, so what a stage knows of a
// channel is loaded once, and its sums stay in registers. A head or a stage is a *link*, with:
//
// - `start`, which returns what the thread keeps;
// - `fetch`, which starts the loads for one row. Several rows are fetched before any is used;
// - `apply`, which changes the values and writes;
// - `finish`, which all threads of the block call together.
#pragma once
#include "functions.cuh"

constexpr int ROWS_THREADS = 256;

struct Nothing {};

// A thread's place in its block, which is `down` rows of `across` threads. A few may be left over.
struct Tile {
    int across, down;
    i64 first_column, columns;
};

struct Link {
    DEVICE Nothing start(i64 column) const { return {}; }
    template <class Kept> DEVICE Nothing fetch(const Kept&, i64 row, i64 column) const { return {}; }
    template <class Kept> DEVICE void finish(const Kept&, const Tile&) const {}
};

#define FETCH template <class Kept> DEVICE auto fetch(const Kept& kept, i64 row, i64 column) const
#define APPLY                                           \
    template <class Values, class Kept, class Fetched> \
    DEVICE void apply(Values& v, Kept& kept, const Fetched& fetched, i64 row, i64 column) const
#define FINISH template <class Kept> DEVICE void finish(const Kept& kept, const Tile& tile) const
#define EACH_LANE UNROLL for (int i = 0; i < N; i++)

template <class First, class Second> struct Both {
    First first;
    Second second;
};

template <class First, class Second> DEVICE Both<First, Second> both(First first, Second second) {
    return {first, second};
}

template <int N, class First, class... Rest> struct Chain {
    First first;
    Chain<N, Rest...> rest;

    DEVICE auto start(i64 column) const { return both(first.start(column), rest.start(column)); }
    FETCH { return both(first.fetch(kept.first, row, column), rest.fetch(kept.second, row, column)); }
    APPLY {
        first.apply(v, kept.first, fetched.first, row, column);
        rest.apply(v, kept.second, fetched.second, row, column);
    }
    FINISH {
        first.finish(kept.first, tile);
        rest.finish(kept.second, tile);
    }
};

template <int N, class Last> struct Chain<N, Last> : Last {};

// The grid is tiles of channels by pieces of the rows. A piece's rows are spread over the whole
// tensor, so that all blocks move through it together.
template <int N, int IN_FLIGHT, class... Links> struct Rows {
    static constexpr int THREADS = ROWS_THREADS, MIN_BLOCKS = 2;
    i64 rows, columns, across;
    // What the launch before touched last is still in the cache, so a pass starts there.
    i64 backwards;
    Chain<N, Links...> chain;

    DEVICE void run() const {
        Tile tile{int(across), THREADS / int(across), blockIdx.x * across * N, columns};
        int lane_down = threadIdx.x / tile.across;
        i64 column = tile.first_column + threadIdx.x % tile.across * N;
        bool works = column < columns && lane_down < tile.down;
        auto kept = chain.start(works ? column : 0);

        i64 stride = i64(gridDim.y) * tile.down, first = i64(blockIdx.y) * tile.down + lane_down;
        i64 left = works ? rows - first : 0;
        i64 row = backwards ? rows - 1 - first : first, step = backwards ? -stride : stride;
        if constexpr (IN_FLIGHT > 1) {
            for (; left > (IN_FLIGHT - 1) * stride; left -= IN_FLIGHT * stride) {
                take<IN_FLIGHT>(kept, row, step, column);
            }
        }
        for (; left > 0; left -= stride) take<1>(kept, row, step, column);
        chain.finish(kept, tile);
    }

    template <int COUNT, class Kept> DEVICE void take(Kept& kept, i64& row, i64 step, i64 column) const {
        decltype(chain.fetch(kept, row, column)) fetched[COUNT];
        UNROLL for (int k = 0; k < COUNT; k++) fetched[k] = chain.fetch(kept, row + k * step, column);
        UNROLL for (int k = 0; k < COUNT; k++, row += step) {
            Floats<N> v;
            chain.apply(v, kept, fetched[k], row, column);
        }
    }
};

// One value for each channel, at any alignment.
struct Vector {
    const float* first;

    template <int N> DEVICE Floats<N> at(i64 column) const {
        Floats<N> values;
        EACH_LANE values[i] = first[column + i];
        return values;
    }
};

// `(x − mean) · scale + shift`
template <int N> struct Norm {
    Vector mean, scale, shift;

    struct Factors {
        Floats<N> mean, scale, shift;

        DEVICE float of(float x, int lane) const { return fmaf(x - mean[lane], scale[lane], shift[lane]); }
    };

    DEVICE Factors start(i64 column) const { return {mean.at<N>(column), scale.at<N>(column), shift.at<N>(column)}; }
};

// Takes the place of a `Norm`.
template <int N> struct NoNorm {
    i64 unused;

    struct Factors {
        DEVICE float of(float x, int lane) const { return x; }
    };

    DEVICE Factors start(i64 column) const { return {}; }
};

// A link that reads a tensor of the values' shape.
template <int N, class T> struct Reading : Link {
    Matrix<const T> tensor;

    FETCH { return ::fetch<N>(tensor.at(row, column)); }
};
