// Attention of new tokens to a cache `[n, capacity, 2c]` of keys beside values.

#pragma once
#include "attention.cuh"

// `filled` tokens of each sequence are in use.
struct Cache {
    Matrix<float> rows;
    i64 capacity;
    const i32* filled;

    // Where the new tokens start. A position that the program computes is only reported after the run, so it is
    // limited here to where they fit.
    DEVICE int start(const Heads& heads) const {
        u32 last = u32(capacity - heads.length);
        return int(u32(*filled) < last ? u32(*filled) : last);
    }

    // The keys or the values of this block's head.
    template <int WIDTH> DEVICE Matrix<float> of(const Heads& heads, Part part, int token) const {
        return heads.of<WIDTH>(rows, part - KEYS, token, capacity);
    }

    template <int WIDTH> DEVICE Matrix<const float> all(const Heads& heads, Part part) const {
        return {of<WIDTH>(heads, part, 0).first, rows.pitch};
    }

    // Stores the keys and values of `count` new tokens of this block's head, from `first` on.
    template <int WIDTH, int THREADS, class Qkv>
    DEVICE void append(const Heads& heads, Matrix<const Qkv> qkv, int first, int count) const {
        if (start(heads) != *filled) return;
        for (int i = threadIdx.x; i < count * 2 * WIDTH; i += THREADS) {
            int token = first + i / (2 * WIDTH), channel = i % WIDTH;
            Part part = i / WIDTH % 2 ? VALUES : KEYS;
            of<WIDTH>(heads, part, start(heads) + token).first[channel] =
                widen(heads.of<WIDTH>(qkv, part, token).first[channel]);
        }
    }
};

// The first launch for several new tokens. A block stores `ROWS` of them.
template <int WIDTH, int ROWS, class Qkv> struct ExtendCache {
    static constexpr int THREADS = 256, MIN_BLOCKS = 1;

    Matrix<const Qkv> qkv;
    Cache cache;
    Heads heads;

    DEVICE void run() const {
        if (heads.is_spare()) return;
        int first = blockIdx.y * ROWS;
        cache.append<WIDTH, THREADS>(heads, qkv, first, min(ROWS, int(heads.length) - first));
    }
};

// The second, with the shared memory of `Attention`.
template <class Plan, class Qkv, class Y> struct AttendToCache {
    static constexpr int THREADS = Plan::THREADS, MIN_BLOCKS = Plan::MIN_BLOCKS;
    static constexpr int WIDTH = Plan::Core::WIDTH;

    Matrix<const Qkv> qkv;
    Cache cache;
    Matrix<Y> y;
    Heads heads;

    DEVICE void run() const {
        if (heads.is_spare()) return;
        int first = (gridDim.y - 1 - blockIdx.y) * Plan::ROWS;
        attend<Plan>(heads.of<WIDTH>(qkv, QUERIES, first), cache.all<WIDTH>(heads, KEYS),
                     cache.all<WIDTH>(heads, VALUES), heads.of<WIDTH>(y, 0, first), nullptr,
                     cache.start(heads) + first, int(heads.length) - first, heads.scale);
    }
};

// The only launch for one new token. A block has one head, and deals its keys to teams of 8 lanes,
// each with a softmax of its own. Those are merged at the end.
template <int WIDTH, class Qkv, class Y> struct AttendOnce {
    static constexpr int THREADS = 512, MIN_BLOCKS = 1;
    using Team = Dealing<1, 8, 1>;
    static constexpr int WARPS = THREADS / WARP, TEAMS = THREADS / 8, CHANNELS = (WIDTH + 7) / 8;
    // The keys that a team has on their way at once. Memory's delay is all that this kernel costs.
    static constexpr int BATCH = WIDTH <= 64 ? 4 : WIDTH <= 128 ? 2 : 1;

    Matrix<const Qkv> qkv;
    Cache cache;
    Matrix<Y> y;
    Heads heads;

    template <class T> static DEVICE void read(float* to, const T* row, bool present) {
        UNROLL for (int c = 0; c < CHANNELS; c++) {
            to[c] = present && Team::column(c) < WIDTH ? widen(row[Team::column(c)]) : 0.0f;
        }
    }

    static DEVICE float sum_over_teams(float part) {
        part += __shfl_xor_sync(WHOLE_WARP, part, 8);
        return part + __shfl_xor_sync(WHOLE_WARP, part, 16);
    }

    DEVICE void run() const {
        __shared__ float shifts[TEAMS], totals[WARPS], results[WARPS][8 * CHANNELS];
        if (heads.is_spare()) return;
        int team = threadIdx.x / 8, warp = threadIdx.x / WARP, end = cache.start(heads) + 1;
        float query[CHANNELS], result[CHANNELS] = {};
        read(query, heads.of<WIDTH>(qkv, QUERIES, 0).first, true);
        cache.append<WIDTH, THREADS>(heads, qkv, 0, 1);
        __syncthreads();

        // The shift starts finite, since a team may get no key.
        float scale = heads.scale * LOG2_E, shift = -3e38f, total = 0.0f;
        Matrix<const float> keys = cache.all<WIDTH>(heads, KEYS);
        Matrix<const float> values = cache.all<WIDTH>(heads, VALUES);
        for (int first = 0; first < end; first += BATCH * TEAMS) {
            float key[BATCH][CHANNELS], value[BATCH][CHANNELS];
            UNROLL for (int b = 0; b < BATCH; b++) {
                int token = first + b * TEAMS + team;
                read(key[b], keys.at(token, 0), token < end);
                read(value[b], values.at(token, 0), token < end);
            }
            UNROLL for (int b = 0; b < BATCH; b++) {
                float score = 0.0f;
                UNROLL for (int c = 0; c < CHANNELS; c++) score += query[c] * key[b][c];
                score = Team::row_sum(score) * scale;
                if (first + b * TEAMS + team >= end) score = -infinity();
                float next = fmaxf(shift, score);
                float factor = quick_exp2(shift - next), weight = quick_exp2(score - next);
                shift = next;
                total = total * factor + weight;
                UNROLL for (int c = 0; c < CHANNELS; c++) {
                    result[c] = result[c] * factor + weight * value[b][c];
                }
            }
        }

        if (Team::column(0) == 0) shifts[team] = shift;
        __syncthreads();
        float peak = shift;
        for (int other = Team::column(0); other < TEAMS; other += 8) {
            peak = fmaxf(peak, shifts[other]);
        }
        float factor = quick_exp2(shift - Team::row_max(peak));
        total = sum_over_teams(total * factor);
        if (lane_index() == 0) totals[warp] = total;
        UNROLL for (int c = 0; c < CHANNELS; c++) {
            float sum = sum_over_teams(result[c] * factor);
            if (lane_index() < 8) results[warp][Team::column(c)] = sum;
        }
        __syncthreads();
        if (threadIdx.x >= WIDTH) return;
        float sum = 0.0f, weights = 0.0f;
        for (int other = 0; other < WARPS; other++) {
            sum += results[other][threadIdx.x];
            weights += totals[other];
        }
        heads.of<WIDTH>(y, 0, 0).first[threadIdx.x] = narrow<Y>(sum / weights);
    }
};
