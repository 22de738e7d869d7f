// The cores for bf16 and f16. Every tensor has the one type, and its rows are aligned to 16 bytes.

#pragma once
#include "attention_cores.cuh"

// What both cores share. A warp has `SLABS` of 16 rows. If it is to `HOLD` its own
// rows, it keeps them in registers.
//
// A tile is bands of 8 rows, and a band is panels of up to 64 channels. In a panel, the row's
// number permutes its chunks of 16 bytes, so that a column of chunks lies in all the banks. With 64
// channels, this is what a descriptor calls the 128-byte swizzle.
template <class T, int HEAD_WIDTH, int SLABS, bool HOLD>
struct TensorCore : Dealing<2 * SLABS, 4, 2> {
    using Lanes = Dealing<2 * SLABS, 4, 2>;
    static_assert(HEAD_WIDTH % 16 == 0);
    static constexpr int WIDTH = HEAD_WIDTH, ROW_BYTES = 2 * WIDTH, ALIGNMENT = 16;
    static constexpr int PANEL = WIDTH % 64 == 0 ? 64 : WIDTH % 32 == 0 ? 32 : 16;
    static constexpr int CHUNKS = PANEL / 8;

    using Result = Registers<2 * SLABS, WIDTH / 4>;

    // The offset of a chunk in the first panel.
    static DEVICE u32 place(u32 row, u32 chunk) {
        return row / 8 * 8 * ROW_BYTES + row % 8 * 2 * PANEL + (chunk ^ row % 8 * CHUNKS / 8) * 16;
    }

    // A place, moved by whole bands, and by channels that share no bit with its own.
    static DEVICE u32 moved(u32 place, int rows, int channels) {
        return (place ^ channels % PANEL * 2) + rows * ROW_BYTES + channels / PANEL * 16 * PANEL;
    }

    // 16×16 elements, with the quarters in the order of a left operand.
    template <bool TRANSPOSED> static DEVICE Fragment square(u32 tile, int row, int channel) {
        u32 own = place(lane_index() % 16, lane_index() / 16);
        return load_fragment<TRANSPOSED>(tile + moved(own, row, channel));
    }

    struct Own {
        u32 first;
        Fragment held[SLABS][WIDTH / 16];

        DEVICE Own(u32 tile, int row) : first(tile + row * ROW_BYTES) {
            UNROLL for (int s = 0; HOLD && s < SLABS; s++) {
                UNROLL for (int k = 0; k < WIDTH; k += 16) {
                    held[s][k / 16] = square<false>(first, 16 * s, k);
                }
            }
        }

        DEVICE Fragment operator()(int slab, int channel) const {
            return HOLD ? held[slab][channel / 16] : square<false>(first, 16 * slab, channel);
        }
    };

    // Sums lie in the lanes just as a left operand does.
    template <int C>
    static DEVICE Fragment operand(const Registers<2 * SLABS, C>& sums, int slab, int column) {
        Fragment fragment;
        UNROLL for (int i = 0; i < 4; i++) {
            const float* pair = sums[2 * slab + i % 2] + column / 4 + i / 2 * 2;
            fragment.pairs[i] = pack<T>(pair[0], pair[1]);
        }
        return fragment;
    }

    template <int COUNT, int THREADS>
    static DEVICE void fill(u32 tile, Matrix<const T> from, int present) {
        constexpr int PASS = THREADS / CHUNKS;
        static_assert(PASS % 8 == 0);
        int row = threadIdx.x / CHUNKS, chunk = threadIdx.x % CHUNKS;
        const T* source = from.at(row, 8 * chunk);
        UNROLL for (int top = 0; top < COUNT; top += PASS) {
            if (top + PASS > COUNT && top + row >= COUNT) break;
            UNROLL for (int channel = 0; channel < WIDTH; channel += PANEL) {
                copy_async<16>(tile + moved(place(row, chunk), top, channel),
                               source + top * from.pitch + channel, row < present - top);
            }
        }
    }

    static DEVICE void write(Matrix<T> to, int present, const Result& result, u32 spare) {
        // Unless they are held, another warp's products may still be reading the spare rows.
        HOLD ? __syncwarp() : __syncthreads();
        u32 own = place(lane_index() / 4, 0) + lane_index() % 4 * 4;
        UNROLL for (int r = 0; r < 2 * SLABS; r++) {
            UNROLL for (int c = 0; c < WIDTH / 4; c += 2) {
                *in_shared<u32>(spare + moved(own, 8 * r, 4 * c)) =
                    pack<T>(result[r][c], result[r][c + 1]);
            }
        }
        __syncwarp();
        UNROLL for (int top = 0; top < Lanes::WARP_ROWS; top += WARP / CHUNKS) {
            int row = top + lane_index() / CHUNKS, chunk = lane_index() % CHUNKS;
            UNROLL for (int channel = 0; channel < WIDTH; channel += PANEL) {
                auto eight = fetch<8>(in_shared<T>(spare + moved(place(row, chunk), 0, channel)));
                if (row < present) put(to.at(row, channel + 8 * chunk), eight);
            }
        }
    }
};

// `mma.sync`, for any multiple of 16 channels.
template <class T, int WIDTH, int SLABS, bool HOLD>
struct WarpCore : TensorCore<T, WIDTH, SLABS, HOLD> {
    using Base = TensorCore<T, WIDTH, SLABS, HOLD>;
    template <int C> using Sums = Registers<2 * SLABS, C>;
    static constexpr int TEAM = 1;

    static DEVICE void publish() {}

    // Adds a product of 16×16 by 16×16 for each slab, from `column` on.
    template <int C>
    static DEVICE void add(Sums<C>& sums, int column, const Fragment* left, const Fragment& right) {
        UNROLL for (int s = 0; s < SLABS; s++) {
            UNROLL for (int i = 0; i < 4; i += 2) {
                warp_product<T>(sums[2 * s] + column / 4 + i, sums[2 * s + 1] + column / 4 + i,
                                left[s], right.pairs[i], right.pairs[i + 1]);
            }
        }
    }

    template <int C>
    static DEVICE void dot(Sums<C>& scores, const typename Base::Own& own, u32 tile) {
        // The second quarter is the upper right here, since the tile's rows are the columns.
        u32 place = Base::place(lane_index() % 8 + lane_index() / 16 * 8, lane_index() / 8 % 2);
        scores = {};
        UNROLL for (int k = 0; k < WIDTH; k += 16) {
            Fragment left[SLABS];
            UNROLL for (int s = 0; s < SLABS; s++) left[s] = own(s, k);
            UNROLL for (int n = 0; n < 4 * C; n += 16) {
                add(scores, n, left, load_fragment<false>(tile + Base::moved(place, n, k)));
            }
        }
    }

    template <int C>
    static DEVICE void accumulate(Sums<WIDTH / 4>& result, const Sums<C>& weights, u32 tile) {
        UNROLL for (int k = 0; k < 4 * C; k += 16) {
            Fragment left[SLABS];
            UNROLL for (int s = 0; s < SLABS; s++) left[s] = Base::operand(weights, s, k);
            UNROLL for (int n = 0; n < WIDTH; n += 16) {
                add(result, n, left, Base::template square<true>(tile, k, n));
            }
        }
    }

    template <int PENDING, int C> static DEVICE void await(Sums<C>&) {}
};

// `wgmma`, for multiples of 64 channels and steps of 64 rows. Products run while the warps go on.
//
// It never holds its own rows: NVRTC 13.0 overwrites their registers with the weights, although the
// loop's next turn needs them. The stand-in cannot show that.
template <class T, int WIDTH> struct GroupCore : TensorCore<T, WIDTH, 1, false> {
    using Base = TensorCore<T, WIDTH, 1, false>;
    template <int C> using Sums = Registers<2, C>;
    static_assert(WIDTH % 64 == 0);
    static constexpr int TEAM = 4;

    static DEVICE void publish() { publish_to_products(); }

    // The start and the bands' distance, both in 16 bytes, and the 128-byte swizzle. The distance
    // between panels is unused, since no product spans two.
    static DEVICE u64 descriptor(u32 tile, int row, int channel) {
        u32 start = shared_address(tile) / 16 % 0x4000 + Base::moved(0, row, channel) / 16;
        return u64(1 << 30 | 8 * Base::ROW_BYTES / 16) << 32 | (start + (1 << 16));
    }

    template <int C> static DEVICE void pin_all(Sums<C>& sums) {
        UNROLL for (int r = 0; r < 2; r++) {
            UNROLL for (int c = 0; c < C; c++) pin(sums[r][c]);
        }
    }

    static DEVICE void dot(Sums<16>& scores, const typename Base::Own& own, u32 tile) {
        u32 team = own.first - own.first % (64 * Base::ROW_BYTES);
        begin_products();
        UNROLL for (int k = 0; k < WIDTH; k += 16) {
            u64 left = descriptor(team, 0, k), right = descriptor(tile, 0, k);
            group_product<T, false>(scores[0], scores[1], left, right, k > 0);
        }
        commit_products();
    }

    static DEVICE void accumulate(Sums<WIDTH / 4>& result, const Sums<16>& weights, u32 tile) {
        Fragment left[4];
        UNROLL for (int k = 0; k < 64; k += 16) {
            left[k / 16] = Base::operand(weights, 0, k);
            UNROLL for (int i = 0; i < 4; i++) pin(left[k / 16].pairs[i]);
        }
        pin_all(result);
        begin_products();
        UNROLL for (int k = 0; k < 64; k += 16) {
            UNROLL for (int n = 0; n < WIDTH; n += 64) {
                u64 right = descriptor(tile, k, n);
                group_product<T, true>(result[0] + n / 4, result[1] + n / 4, left[k / 16], right,
                                       true);
            }
        }
        commit_products();
    }

    template <int PENDING, int C> static DEVICE void await(Sums<C>& sums) {
        await_products<PENDING>();
        pin_all(sums);
    }
};
