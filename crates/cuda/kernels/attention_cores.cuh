// Attention's kernels are written once over a *core*, which multiplies tiles. The one in f32 is
// here, and those for tensor cores are in `attention_tensor_cores.cuh`.
//
// A tile is rows of one head in shared memory, `ROW_BYTES` each, and is named by its offset. A warp
// owns `WARP_ROWS` rows of a tile, and of every result. A core has:
//
//   fill<ROWS, THREADS>(tile, from, present)   starts copying rows, with zeros after the `present`
//   publish()                                  comes between the copies' arrival and a barrier
//   Own(tile, row)                             a warp's rows, from `row` on, as a left operand
//   dot(scores, own, tile)                     starts scores = own · tileᵀ
//   accumulate(result, weights, tile)          starts result += weights · tile
//   await<PENDING>(sums)                       waits for all products but the latest `PENDING`
//   write(to, present, result, spare)          stores a warp's rows, through its rows of a tile
//
// `TEAM` neighbouring warps must multiply together.

#pragma once
#include "tensor_core.cuh"

DEVICE int lane_index() { return threadIdx.x % WARP; }

template <class T> DEVICE T* in_shared(u32 offset) {
    return reinterpret_cast<T*>(shared_memory() + offset);
}

template <int ROWS, int COLUMNS> struct Registers {
    float values[ROWS][COLUMNS];

    DEVICE float* operator[](int row) { return values[row]; }
    DEVICE const float* operator[](int row) const { return values[row]; }
};

// How a warp's scores are dealt to its lanes. A lane has parts of `ROWS` rows. It shares each with
// `ACROSS` lanes in all, which take turns at `RUN` columns.
template <int ROWS, int LANES, int COLUMNS> struct Dealing {
    static constexpr int LANE_ROWS = ROWS, ACROSS = LANES, RUN = COLUMNS;
    static constexpr int WARP_ROWS = ROWS * WARP / ACROSS;

    template <int N> using Scores = Registers<ROWS, N / ACROSS>;

    static DEVICE int row(int r) { return r * (WARP / ACROSS) + lane_index() / ACROSS; }

    static DEVICE int column(int c) {
        return c / RUN * RUN * ACROSS + c % RUN + lane_index() % ACROSS * RUN;
    }

    static DEVICE float row_sum(float part) {
        UNROLL for (int flip = 1; flip < ACROSS; flip *= 2) {
            part += __shfl_xor_sync(WHOLE_WARP, part, flip);
        }
        return part;
    }

    static DEVICE float row_max(float part) {
        UNROLL for (int flip = 1; flip < ACROSS; flip *= 2) {
            part = fmaxf(part, __shfl_xor_sync(WHOLE_WARP, part, flip));
        }
        return part;
    }
};

// Any width, any element types and any alignment. Tiles are f32, with zeros up to `PADDED`.
template <int HEAD_WIDTH, int ROWS> struct FloatCore : Dealing<ROWS, 8, 1> {
    using Lanes = Dealing<ROWS, 8, 1>;
    static constexpr int WIDTH = HEAD_WIDTH, TEAM = 1, ALIGNMENT = 1;
    static constexpr int PADDED = (WIDTH + 31) / 32 * 32;
    // With 16 bytes more, 8 neighbouring rows start in different banks.
    static constexpr int ROW_BYTES = PADDED * 4 + 16;

    // A lane has 4 neighbours of every 32 channels.
    using Result = Registers<ROWS, PADDED / 8>;
    static DEVICE int channel(int c) { return c / 4 * 32 + c % 4 + lane_index() % 8 * 4; }

    struct Own {
        u32 first;

        DEVICE Own(u32 tile, int row) : first(tile + row * ROW_BYTES) {}
    };

    static DEVICE Floats<4> four(u32 tile, int row, int channel) {
        return load<4>(in_shared<float>(tile + row * ROW_BYTES) + channel);
    }

    template <int COUNT, int THREADS, class T>
    static DEVICE void fill(u32 tile, Matrix<const T> from, int present) {
        for (int row = threadIdx.x / WARP; row < COUNT; row += THREADS / WARP) {
            UNROLL for (int first = 0; first < PADDED; first += WARP) {
                int column = first + lane_index();
                bool inside = row < present && column < WIDTH;
                u32 to = tile + row * ROW_BYTES + column * 4;
                if constexpr (sizeof(T) == 4) {
                    copy_async<4>(to, from.at(row, column), inside);
                } else {
                    *in_shared<float>(to) = inside ? widen(*from.at(row, column)) : 0.0f;
                }
            }
        }
    }

    static DEVICE void publish() {}

    template <int C> static DEVICE void dot(Registers<ROWS, C>& scores, const Own& own, u32 tile) {
        scores = {};
        for (int k = 0; k < WIDTH; k += 4) {
            Floats<4> left[ROWS];
            UNROLL for (int r = 0; r < ROWS; r++) left[r] = four(own.first, Lanes::row(r), k);
            UNROLL for (int c = 0; c < C; c++) {
                Floats<4> right = four(tile, Lanes::column(c), k);
                UNROLL for (int r = 0; r < ROWS; r++) {
                    UNROLL for (int i = 0; i < 4; i++) scores[r][c] += left[r][i] * right[i];
                }
            }
        }
    }

    template <int C>
    static DEVICE void accumulate(Result& result, const Registers<ROWS, C>& weights, u32 tile) {
        for (int holder = 0; holder < 8; holder++) {
            UNROLL for (int c = 0; c < C; c++) {
                float weight[ROWS];
                UNROLL for (int r = 0; r < ROWS; r++) {
                    weight[r] = __shfl_sync(WHOLE_WARP, weights[r][c], holder, 8);
                }
                UNROLL for (int j = 0; j < PADDED / 8; j += 4) {
                    Floats<4> right = four(tile, 8 * c + holder, channel(j));
                    UNROLL for (int r = 0; r < ROWS; r++) {
                        UNROLL for (int i = 0; i < 4; i++) result[r][j + i] += weight[r] * right[i];
                    }
                }
            }
        }
    }

    template <int PENDING, class Sums> static DEVICE void await(Sums&) {}

    template <class T>
    static DEVICE void write(Matrix<T> to, int present, const Result& result, u32) {
        UNROLL for (int r = 0; r < ROWS; r++) {
            UNROLL for (int c = 0; c < PADDED / 8; c++) {
                if (Lanes::row(r) < present && channel(c) < WIDTH) {
                    *to.at(Lanes::row(r), channel(c)) = narrow<T>(result[r][c]);
                }
            }
        }
    }
};
