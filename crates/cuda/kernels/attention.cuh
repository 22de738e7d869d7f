// Causal multi-head attention and its gradient, tile by tile, with no score in memory.
//
// A block owns some rows of one head, and the rows that they meet stream past it. Every sum so has
// one owner and one order. For that, the gradient is two kernels, which both compute the scores:
// one owns queries, and the other keys and values.

#pragma once
#include "attention_tensor_cores.cuh"

// A block has `WARPS`, takes `STEP` streamed rows at a time, and has `STAGES` such steps in shared
// memory. `BLOCKS` of them must fit on a multiprocessor.
template <class Multiplier, int WARPS, int STEP_ROWS, int STAGE_COUNT, int BLOCKS> struct Tiling {
    using Core = Multiplier;
    static constexpr int THREADS = WARPS * WARP, MIN_BLOCKS = BLOCKS;
    static constexpr int STEP = STEP_ROWS, STAGES = STAGE_COUNT;
    static constexpr int ROWS = WARPS * Core::WARP_ROWS, TEAM_ROWS = Core::TEAM * Core::WARP_ROWS;
    static constexpr u32 OWN_BYTES = ROWS * Core::ROW_BYTES, STEP_BYTES = STEP * Core::ROW_BYTES;
    static_assert(WARPS % Core::TEAM == 0 && STAGES >= 2);

    using Scores = typename Core::template Scores<STEP>;
    static constexpr int COLUMNS = STEP / Core::ACROSS;

    // Starts copying the block's own rows, of which `present` exist.
    template <class T> static DEVICE void fill_own(u32 tile, Matrix<const T> from, int present) {
        Core::template fill<ROWS, THREADS>(tile, from, present);
    }

    // The warp's first row in the block. The shuffle tells the compiler that its lanes agree.
    static DEVICE int warp_row() {
        return __shfl_sync(WHOLE_WARP, int(threadIdx.x) / WARP, 0) * Core::WARP_ROWS;
    }
};

// `sequences` of `length` tokens, with `heads` each. `scale` is what a score is multiplied by.
//
// The grid is [group, tiles, groups], with one head for each place in a group. Blocks so start with
// the longest of a group, whose keys and values fit in the L2 cache.
struct Heads {
    i64 sequences, heads, length;
    Real scale;

    DEVICE u32 index() const { return blockIdx.z * gridDim.x + blockIdx.x; }
    DEVICE bool is_spare() const { return index() >= u32(sequences * heads); }

    // This block's head, from a token on, in a part of a tensor with `tokens` in a sequence.
    template <int WIDTH, class T>
    DEVICE Matrix<T> of(Matrix<T> tensor, int part, int token, i64 tokens) const {
        u32 sequence = index() / u32(heads), head = index() % u32(heads);
        return {tensor.at(sequence * tokens + token, (part * heads + head) * WIDTH), tensor.pitch};
    }

    template <int WIDTH, class T> DEVICE Matrix<T> of(Matrix<T> tensor, int part, int token) const {
        return of<WIDTH>(tensor, part, token, length);
    }
};

enum Part { QUERIES, KEYS, VALUES };

// Brings the rows of two matrices into a ring of stages, ahead of their use.
//
// If it has `NOTES`, each row also has two numbers, which lie `notes.pitch` apart.
template <class Plan, class A, class B, bool NOTES = false> class Stream {
    using Core = typename Plan::Core;
    static constexpr int STEP = Plan::STEP, STAGES = Plan::STAGES;

    Matrix<const A> a;
    Matrix<const B> b;
    Matrix<const float> notes;
    int unread;
    u32 ring, stage = STAGES - 1;

    DEVICE u32 tile(u32 index) const { return ring + index * Plan::STEP_BYTES; }
    DEVICE u32 note(u32 index) const { return tile(2 * STAGES) + index * 4; }

    DEVICE void read_into(u32 target) {
        if (unread > 0) {
            Core::template fill<STEP, Plan::THREADS>(tile(2 * target), a, unread);
            Core::template fill<STEP, Plan::THREADS>(tile(2 * target + 1), b, unread);
            if constexpr (NOTES) {
                static_assert(2 * STEP <= Plan::THREADS);
                int which = threadIdx.x / STEP, row = threadIdx.x % STEP;
                u32 to = note(2 * STEP * target + threadIdx.x);
                if (which < 2) copy_async<4>(to, notes.at(which, row), row < unread);
                notes.first += STEP;
            }
            a.first += STEP * a.pitch;
            b.first += STEP * b.pitch;
            unread -= STEP;
        }
        commit_copies();
    }

public:
    // `ring` is where its shared memory starts.
    DEVICE Stream(u32 ring, int rows, Matrix<const A> a, Matrix<const B> b,
                  Matrix<const float> notes = {})
        : a(a), b(b), notes(notes), unread(rows), ring(ring) {
        commit_copies();
        UNROLL for (int target = 0; target < STAGES - 1; target++) read_into(target);
    }

    // Waits for the copies that were started before the stream.
    DEVICE void await_earlier() const {
        await_copies<STAGES - 1>();
        __syncthreads();
    }

    // Waits for the next step, and refills the stage of the last.
    DEVICE void advance() {
        await_copies<STAGES - 2>();
        Core::publish();
        __syncthreads();
        read_into(stage);
        stage = stage == STAGES - 1 ? 0 : stage + 1;
    }

    DEVICE u32 first() const { return tile(2 * stage); }
    DEVICE u32 second() const { return tile(2 * stage + 1); }
    DEVICE const float* noted(int which) const {
        return in_shared<float>(note((2 * stage + which) * STEP));
    }
};

// Hides the keys that come after their queries. A warp's first row is `lead` tokens after its first
// column, and its rows are the part `ROWS`.
template <class Core, Part ROWS, int R, int C> DEVICE void mask(Registers<R, C>& scores, int lead) {
    int own_lead = lead + Core::row(0) - Core::column(0);
    UNROLL for (int r = 0; r < R; r++) {
        UNROLL for (int c = 0; c < C; c++) {
            int gap = Core::column(c) - Core::column(0) - (Core::row(r) - Core::row(0));
            if (ROWS == QUERIES ? own_lead < gap : own_lead > gap) scores[r][c] = -infinity();
        }
    }
}

template <int R, int C> DEVICE void scale_row(Registers<R, C>& sums, int r, float factor) {
    UNROLL for (int c = 0; c < C; c++) sums[r][c] *= factor;
}

// A softmax over keys that come a step at a time, in powers of two.
//
// A row's powers are taken from its `shift`, which follows its highest score only when that gets
// `SLACK` ahead. Few steps but the first must therefore rescale the result.
template <class Core> struct RunningSoftmax {
    static constexpr int R = Core::LANE_ROWS;
    static constexpr float SLACK = 6.0f, LN_2 = 0.6931471805599453f;

    float scale, shift[R], total[R];

    DEVICE explicit RunningSoftmax(float natural_scale) : scale(natural_scale * LOG2_E) {
        UNROLL for (int r = 0; r < R; r++) shift[r] = -infinity(), total[r] = 0.0f;
    }

    // Turns scores into weights, on the same scale as `result`.
    template <int C> DEVICE void weigh(Registers<R, C>& scores, typename Core::Result& result) {
        float highest[R];
        bool outgrown = false;
        UNROLL for (int r = 0; r < R; r++) {
            highest[r] = scores[r][0];
            UNROLL for (int c = 1; c < C; c++) highest[r] = fmaxf(highest[r], scores[r][c]);
            highest[r] *= scale;
            outgrown |= highest[r] > shift[r] + SLACK;
        }
        if (__ballot_sync(WHOLE_WARP, outgrown)) {
            UNROLL for (int r = 0; r < R; r++) {
                // A row follows its own scores alone, so later tokens change no bit of it.
                float peak = Core::row_max(highest[r]);
                float next = peak > shift[r] + SLACK ? peak : shift[r];
                float factor = quick_exp2(shift[r] - next);
                shift[r] = next;
                total[r] *= factor;
                scale_row(result, r, factor);
            }
        }
        UNROLL for (int r = 0; r < R; r++) {
            UNROLL for (int c = 0; c < C; c++) {
                scores[r][c] = quick_exp2(fmaf(scores[r][c], scale, -shift[r]));
                total[r] += scores[r][c];
            }
        }
    }

    // Divides a row by its sum of weights, and returns that sum's natural logarithm.
    DEVICE float finish(typename Core::Result& result, int r) const {
        float sum = Core::row_sum(total[r]);
        scale_row(result, r, __fdividef(1.0f, sum));
        return (shift[r] + log2f(sum)) * LN_2;
    }
};

// Attends with the block's queries, of which `present` are left and the first is the token
// `position`. `keys` and `values` start at token 0. `lse` may be null.
template <class Plan, class Q, class K, class Y>
DEVICE void attend(Matrix<const Q> queries, Matrix<const K> keys, Matrix<const K> values,
                   Matrix<Y> y, float* lse, int position, int present, float scale) {
    using Core = typename Plan::Core;
    int row = Plan::warp_row(), end = position + min(present, Plan::ROWS);
    int team_end = position + (row / Plan::TEAM_ROWS + 1) * Plan::TEAM_ROWS;

    Plan::fill_own(0, queries, present);
    Stream<Plan, K, K> stream(Plan::OWN_BYTES, end, keys, values);
    stream.await_earlier();
    typename Core::Own own(0, row);

    typename Core::Result result = {};
    RunningSoftmax<Core> softmax(scale);
    for (int key = 0; key < end; key += Plan::STEP) {
        stream.advance();
        if (key >= team_end) continue;
        typename Plan::Scores scores;
        Core::dot(scores, own, stream.first());
        Core::template await<0>(scores);
        int lead = position + row - key;
        if (lead < Plan::STEP - 1) mask<Core, QUERIES>(scores, lead);
        softmax.weigh(scores, result);
        Core::accumulate(result, scores, stream.second());
        Core::template await<0>(result);
    }

    UNROLL for (int r = 0; r < Core::LANE_ROWS; r++) {
        float logarithm = softmax.finish(result, r);
        int query = row + Core::row(r);
        if (lse && query < present && Core::column(0) == 0) lse[query] = logarithm;
    }
    Core::write(Matrix<Y>{y.at(row, 0), y.pitch}, present - row, result, row * Core::ROW_BYTES);
}

// Its shared memory is one tile of its own rows and the ring.
template <class Plan, class Qkv, class Y> struct Attention {
    static constexpr int THREADS = Plan::THREADS, MIN_BLOCKS = Plan::MIN_BLOCKS;
    static constexpr int WIDTH = Plan::Core::WIDTH;

    Matrix<const Qkv> qkv;
    Matrix<Y> y;
    float* lse;
    Heads heads;

    DEVICE void run() const {
        if (heads.is_spare()) return;
        int first = (gridDim.y - 1 - blockIdx.y) * Plan::ROWS;
        attend<Plan>(heads.of<WIDTH>(qkv, QUERIES, first), heads.of<WIDTH>(qkv, KEYS, 0),
                     heads.of<WIDTH>(qkv, VALUES, 0), heads.of<WIDTH>(y, 0, first),
                     lse + heads.index() * heads.length + first, first, int(heads.length) - first,
                     heads.scale);
    }
};
