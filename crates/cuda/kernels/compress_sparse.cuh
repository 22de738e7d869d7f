// A sum of each rank's largest values: those past a threshold, or the top k, where earlier ones win
// ties.
//
// The k-th magnitude is found in linear time, a byte at a time from the top, by counting. Each block
// has one stretch of the values, so the chosen ones come out in the order of their indices.
#pragma once
#include "functions.cuh"

// A block has a thread for each digit.
constexpr int DIGITS = 256, TOP_SHIFT = 24;

// Orders as |x| does, with NaN above all, so that a NaN is sent and not hidden.
DEVICE u32 magnitude(float x) { return __float_as_uint(x) & 0x7fffffffu; }

// The digits of the k-th magnitude so far, and how many values with just those digits are chosen.
struct Cut {
    u32 least, ties;
};

struct Entry {
    u32 index;
    float value;
};

struct Stretch {
    i64 begin, end;

    static DEVICE Stretch of(i64 count) { return {count * blockIdx.x / gridDim.x, count * (blockIdx.x + 1) / gridDim.x}; }
};

// Moves the values of at least this magnitude from `kept` to `sent`, and leaves zeros for the rest.
struct Sift {
    static constexpr int THREADS = DIGITS, MIN_BLOCKS = 1;
    float *kept, *sent;
    i64 count;
    Real least;

    DEVICE void run() const {
        Stretch own = Stretch::of(count);
        for (i64 at = own.begin + threadIdx.x; at < own.end; at += THREADS) {
            float x = kept[at];
            bool goes = magnitude(x) >= magnitude(least);
            sent[at] = goes ? x : 0.0f;
            kept[at] = goes ? 0.0f : x;
        }
    }
};

// What a block has counted: its values above the cut so far, and each next digit of those at it.
struct Tally {
    u32 above, digits[DIGITS];
};

struct CountDigits {
    static constexpr int THREADS = DIGITS, MIN_BLOCKS = 1;
    const float* values;
    i64 count, shift;
    const Cut* cut;
    Tally* tallies;

    DEVICE void run() const {
        __shared__ Tally tally;
        tally.digits[threadIdx.x] = 0;
        if (threadIdx.x == 0) tally.above = 0;
        __syncthreads();
        u32 known = shift == TOP_SHIFT ? 0 : cut->least >> shift >> 8, above = 0;
        Stretch own = Stretch::of(count);
        for (i64 at = own.begin + threadIdx.x; at < own.end; at += THREADS) {
            u32 digits = magnitude(values[at]) >> shift;
            above += digits >> 8 > known;
            // Counts are exact, so the order of these does not matter.
            if (digits >> 8 == known) atomicAdd(&tally.digits[digits % DIGITS], 1u);
        }
        atomicAdd(&tally.above, above);
        __syncthreads();
        tallies[blockIdx.x].digits[threadIdx.x] = tally.digits[threadIdx.x];
        if (threadIdx.x == 0) tallies[blockIdx.x].above = tally.above;
    }
};

// It runs as one block.
struct ChooseDigit {
    static constexpr int THREADS = DIGITS, MIN_BLOCKS = 1;
    const Tally* tallies;
    i64 blocks, shift, k;
    Cut* cut;

    DEVICE void run() const {
        __shared__ u32 totals[DIGITS];
        Cut before = shift == TOP_SHIFT ? Cut{0, u32(k)} : *cut;
        u32 own = 0, above = 0;
        for (i64 block = 0; block < blocks; block++) own += tallies[block].digits[threadIdx.x];
        totals[threadIdx.x] = own;
        __syncthreads();
        for (int digit = threadIdx.x + 1; digit < DIGITS; digit++) above += totals[digit];
        if (above < before.ties && before.ties <= above + own) {
            *cut = {before.least | threadIdx.x << shift, before.ties - above};
        }
    }
};

// Moves the chosen values from `kept` to `entries`. The tallies are those of the last digit.
struct TakeLargest {
    static constexpr int THREADS = DIGITS, MIN_BLOCKS = 1;
    float* kept;
    i64 count;
    const Cut* cut;
    const Tally* tallies;
    Entry* entries;

    struct Passed {
        u32 above, ties;
    };

    // What the blocks before this one have.
    DEVICE Passed before_block(u32 last_digit) const {
        __shared__ Passed all;
        if (threadIdx.x == 0) all = {0, 0};
        __syncthreads();
        Passed own{0, 0};
        for (u32 block = 0; block < blockIdx.x; block++) {
            u32 counted = tallies[block].digits[threadIdx.x];
            own.above += (threadIdx.x > last_digit ? counted : 0) + (threadIdx.x == 0 ? tallies[block].above : 0);
            own.ties += threadIdx.x == last_digit ? counted : 0;
        }
        atomicAdd(&all.above, own.above);
        atomicAdd(&all.ties, own.ties);
        __syncthreads();
        return all;
    }

    DEVICE void run() const {
        __shared__ Passed of_warps[THREADS / WARP];
        Cut limit = *cut;
        Passed passed = before_block(limit.least % DIGITS);
        Stretch own = Stretch::of(count);
        u32 warp = threadIdx.x / WARP, earlier_lanes = (1u << threadIdx.x % WARP) - 1;
        for (i64 first = own.begin; first < own.end; first += THREADS) {
            i64 at = first + threadIdx.x;
            float x = at < own.end ? kept[at] : 0.0f;
            bool is_above = magnitude(x) > limit.least, is_tie = at < own.end && magnitude(x) == limit.least;
            u32 above = __ballot_sync(WHOLE_WARP, is_above), ties = __ballot_sync(WHOLE_WARP, is_tie);
            if (threadIdx.x % WARP == 0) of_warps[warp] = {u32(__popc(above)), u32(__popc(ties))};
            __syncthreads();
            Passed before{u32(__popc(above & earlier_lanes)), u32(__popc(ties & earlier_lanes))};
            UNROLL for (u32 other = 0; other < THREADS / WARP; other++) {
                if (other == warp) before = {before.above + passed.above, before.ties + passed.ties};
                passed = {passed.above + of_warps[other].above, passed.ties + of_warps[other].ties};
            }
            bool goes = is_above || (is_tie && before.ties < limit.ties);
            if (goes) entries[before.above + min(before.ties, limit.ties)] = {u32(at), x};
            // One overflowed step must not spoil all later ones.
            if (goes || !(fabsf(x) < infinity())) kept[at] = 0.0f;
            __syncthreads();
        }
    }
};

// Sums `k` entries of each rank, in the order of the ranks.
struct SumEntries {
    static constexpr int THREADS = DIGITS, MIN_BLOCKS = 1;
    const Entry* entries;
    i64 k, ranks;
    float* totals;
    i64 count;

    DEVICE void run() const {
        Stretch own = Stretch::of(count);
        for (i64 at = own.begin + threadIdx.x; at < own.end; at += THREADS) totals[at] = 0.0f;
        for (i64 rank = 0; rank < ranks; rank++) {
            __syncthreads();
            const Entry* theirs = entries + rank * k;
            i64 first = 0;
            for (i64 past = k; first < past;) {
                i64 middle = (first + past) / 2;
                if (theirs[middle].index < own.begin) first = middle + 1;
                else past = middle;
            }
            for (i64 at = first + threadIdx.x; at < k && theirs[at].index < own.end; at += THREADS) {
                totals[theirs[at].index] += theirs[at].value;
            }
        }
    }
};
