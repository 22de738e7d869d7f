// The gradient of attention. With weights `p = exp(score - lse)`, a score's gradient is
// `p · (dy·v - dy·y)`.
//
// `QueryGradient` runs first. It leaves two notes on each query for `KeyGradient`, as
// `[n, heads, 2, t]`: `lse` in powers of two, and `dy·y`. Each kernel's shared memory is two tiles
// of its own rows and the ring.

#pragma once
#include "attention.cuh"

template <class Plan, class Dy, class Qkv, class Y, class Dqkv> struct QueryGradient {
    using Core = typename Plan::Core;
    static constexpr int THREADS = Plan::THREADS, MIN_BLOCKS = Plan::MIN_BLOCKS;
    static constexpr int WIDTH = Core::WIDTH, R = Core::LANE_ROWS;

    Matrix<const Dy> dy;
    Matrix<const Qkv> qkv;
    Matrix<const Y> y;
    const float* lse;
    Matrix<Dqkv> dqkv;
    float* notes;
    Heads heads;

    // This lane's part of `dy·y`.
    DEVICE float part_of_mean(int token) const {
        constexpr int N = Core::ALIGNMENT == 1 ? 1 : WIDTH % 32 == 0 ? 8 : 4;
        const Dy* slopes = heads.of<WIDTH>(dy, 0, token).first;
        const Y* results = heads.of<WIDTH>(y, 0, token).first;
        float part = 0.0f;
        UNROLL for (int first = 0; first < WIDTH; first += N * Core::ACROSS) {
            int channel = first + lane_index() % Core::ACROSS * N;
            if (channel >= WIDTH) break;
            Floats<N> slope = load<N>(slopes + channel), result = load<N>(results + channel);
            UNROLL for (int i = 0; i < N; i++) part += slope[i] * result[i];
        }
        return part;
    }

    DEVICE void run() const {
        if (heads.is_spare()) return;
        int length = heads.length, first = (gridDim.y - 1 - blockIdx.y) * Plan::ROWS;
        int row = Plan::warp_row(), end = min(first + Plan::ROWS, length);
        int team_end = first + (row / Plan::TEAM_ROWS + 1) * Plan::TEAM_ROWS;

        constexpr u32 SLOPES = Plan::OWN_BYTES;
        Plan::fill_own(0, heads.of<WIDTH>(qkv, QUERIES, first), end - first);
        Plan::fill_own(SLOPES, heads.of<WIDTH>(dy, 0, first), end - first);
        Stream<Plan, Qkv, Qkv> stream(2 * Plan::OWN_BYTES, end, heads.of<WIDTH>(qkv, KEYS, 0),
                                      heads.of<WIDTH>(qkv, VALUES, 0));

        // Rows past the end are never stored, so they may repeat the last.
        float shift[R], mean[R];
        UNROLL for (int r = 0; r < R; r++) {
            int token = min(first + row + Core::row(r), length - 1);
            shift[r] = lse[heads.index() * heads.length + token] * LOG2_E;
            mean[r] = part_of_mean(token);
        }
        UNROLL for (int r = 0; r < R; r++) {
            mean[r] = Core::row_sum(mean[r]);
            int token = first + row + Core::row(r);
            if (token < length && Core::column(0) == 0) {
                float* note = notes + heads.index() * heads.length * 2 + token;
                note[0] = shift[r];
                note[length] = mean[r];
            }
        }
        stream.await_earlier();
        typename Core::Own queries(0, row), slopes(SLOPES, row);

        float scale = heads.scale * LOG2_E;
        typename Core::Result result = {};
        for (int key = 0; key < end; key += Plan::STEP) {
            stream.advance();
            if (key >= team_end) continue;
            typename Plan::Scores weights, changes;
            Core::dot(weights, queries, stream.first());
            Core::dot(changes, slopes, stream.second());
            Core::template await<1>(weights);
            int lead = first + row - key;
            if (lead < Plan::STEP - 1) mask<Core, QUERIES>(weights, lead);
            UNROLL for (int r = 0; r < R; r++) {
                UNROLL for (int c = 0; c < Plan::COLUMNS; c++) {
                    weights[r][c] = quick_exp2(fmaf(weights[r][c], scale, -shift[r]));
                }
            }
            Core::template await<0>(changes);
            UNROLL for (int r = 0; r < R; r++) {
                UNROLL for (int c = 0; c < Plan::COLUMNS; c++) {
                    changes[r][c] = weights[r][c] * (changes[r][c] - mean[r]);
                }
            }
            Core::accumulate(result, changes, stream.first());
            Core::template await<0>(result);
        }

        UNROLL for (int r = 0; r < R; r++) scale_row(result, r, heads.scale);
        Core::write(heads.of<WIDTH>(dqkv, QUERIES, first + row), end - first - row, result,
                    row * Core::ROW_BYTES);
    }
};

// The gradients for keys and values. Its scores are transposed: a row is a key.
template <class Plan, class Dy, class Qkv, class Dqkv> struct KeyGradient {
    using Core = typename Plan::Core;
    static constexpr int THREADS = Plan::THREADS, MIN_BLOCKS = Plan::MIN_BLOCKS;
    static constexpr int WIDTH = Core::WIDTH, R = Core::LANE_ROWS;

    Matrix<const Dy> dy;
    Matrix<const Qkv> qkv;
    const float* notes;
    Matrix<Dqkv> dqkv;
    Heads heads;

    // Calls `visit(r, c, note)` for each score, with the note on its query.
    template <class Visit> static DEVICE void with_notes(const float* noted, Visit visit) {
        UNROLL for (int c = 0; c < Plan::COLUMNS; c += Core::RUN) {
            Floats<Core::RUN> run = load<Core::RUN>(noted + Core::column(c));
            UNROLL for (int r = 0; r < R; r++) {
                UNROLL for (int i = 0; i < Core::RUN; i++) visit(r, c + i, run[i]);
            }
        }
    }

    DEVICE void run() const {
        if (heads.is_spare()) return;
        int first = blockIdx.y * Plan::ROWS, present = int(heads.length) - first;
        int row = Plan::warp_row(), team_row = row / Plan::TEAM_ROWS * Plan::TEAM_ROWS;

        constexpr u32 VALUE_TILE = Plan::OWN_BYTES;
        Plan::fill_own(0, heads.of<WIDTH>(qkv, KEYS, first), present);
        Plan::fill_own(VALUE_TILE, heads.of<WIDTH>(qkv, VALUES, first), present);
        // Queries past the end come as zeros, as do their `dy` and their notes, and so add nothing.
        Matrix<const float> noted{notes + heads.index() * heads.length * 2 + first, heads.length};
        Stream<Plan, Qkv, Dy, true> stream(2 * Plan::OWN_BYTES, present,
                                           heads.of<WIDTH>(qkv, QUERIES, first),
                                           heads.of<WIDTH>(dy, 0, first), noted);
        stream.await_earlier();
        typename Core::Own keys(0, row), values(VALUE_TILE, row);

        float scale = heads.scale * LOG2_E;
        typename Core::Result for_keys = {}, for_values = {};
        for (int query = 0; query < present; query += Plan::STEP) {
            stream.advance();
            if (query + Plan::STEP <= team_row) continue;
            typename Plan::Scores weights, changes;
            Core::dot(weights, keys, stream.first());
            Core::dot(changes, values, stream.second());
            Core::template await<1>(weights);
            int lead = row - query;
            if (lead + Core::WARP_ROWS > 1) mask<Core, KEYS>(weights, lead);
            with_notes(stream.noted(0), [&](int r, int c, float shift) {
                weights[r][c] = quick_exp2(fmaf(weights[r][c], scale, -shift));
            });
            Core::template await<0>(changes);
            with_notes(stream.noted(1), [&](int r, int c, float mean) {
                changes[r][c] = weights[r][c] * (changes[r][c] - mean);
            });
            Core::accumulate(for_keys, changes, stream.first());
            Core::accumulate(for_values, weights, stream.second());
            Core::template await<0>(for_values);
            Core::template await<0>(for_keys);
        }

        UNROLL for (int r = 0; r < R; r++) scale_row(for_keys, r, heads.scale);
        u32 spare = row * Core::ROW_BYTES;
        Core::write(heads.of<WIDTH>(dqkv, KEYS, first + row), present - row, for_keys, spare);
        Core::write(heads.of<WIDTH>(dqkv, VALUES, first + row), present - row, for_values,
                    VALUE_TILE + spare);
    }
};
