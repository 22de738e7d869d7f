// A sum over the ranks that travels in 16 bits and is added in f32.
//
// Each rank sums one part of the chunks and sends it back, so a value is rounded twice. `kept` takes
// both errors. A block has one chunk, and a thread eight neighbours in it.
#pragma once
#include "functions.cuh"

constexpr int NARROW_THREADS = 256, CHUNK = 8 * NARROW_THREADS;

DEVICE float power_of_two(int exponent) { return __uint_as_float(u32(127 + exponent) << 23); }

template <class T> constexpr bool IS_SCALED = false;
template <> constexpr bool IS_SCALED<f16> = true;

// Values that were multiplied by a power of two, which gives f16 the range of f32.
template <class T> struct alignas(16) Chunk {
    T values[CHUNK];
    i32 exponent;

    DEVICE Floats<8> decode() const {
        Floats<8> own = load<8>(values + 8 * threadIdx.x);
        UNROLL for (int i = 0; i < 8; i++) own[i] = __fmul_rn(own[i], power_of_two(-exponent));
        return own;
    }

    // Returns what rounding has lost.
    DEVICE Floats<8> encode(const Floats<8>& exact) {
        int shift = 0;
        if constexpr (IS_SCALED<T>) {
            // The largest finite value goes to [2¹⁴, 2¹⁵), from where it cannot round to infinity.
            float largest = 0.0f;
            UNROLL for (int i = 0; i < 8; i++) {
                if (fabsf(exact[i]) < infinity()) largest = fmaxf(largest, fabsf(exact[i]));
            }
            largest = over_team<Max, NARROW_THREADS>(largest, NARROW_THREADS, 1);
            shift = min(14 + 127 - int(__float_as_uint(largest) >> 23), 126);
        }
        Pack<T, 8> rounded;
        Floats<8> lost;
        UNROLL for (int i = 0; i < 8; i++) {
            rounded[i] = narrow<T>(exact[i] * power_of_two(shift));
            float sent = __fmul_rn(widen(rounded[i]), power_of_two(-shift));
            // One overflowed step must not spoil all later ones.
            lost[i] = fabsf(sent) < infinity() ? exact[i] - sent : 0.0f;
        }
        put(values + 8 * threadIdx.x, rounded);
        if (threadIdx.x == 0) exponent = shift;
        return lost;
    }
};

template <class T> struct EncodeTerms {
    static constexpr int THREADS = NARROW_THREADS, MIN_BLOCKS = 1;
    float* kept;
    i64 count;
    Chunk<T>* chunks;

    DEVICE void run() const {
        i64 first = i64(blockIdx.x) * CHUNK + 8 * threadIdx.x;
        Floats<8> exact;
        UNROLL for (int i = 0; i < 8; i++) exact[i] = first + i < count ? kept[first + i] : 0.0f;
        Floats<8> lost = chunks[blockIdx.x].encode(exact);
        UNROLL for (int i = 0; i < 8; i++) {
            if (first + i < count) kept[first + i] = lost[i];
        }
    }
};

// `terms` has this rank's part from each rank in turn. The grid is one part.
template <class T> struct SumTerms {
    static constexpr int THREADS = NARROW_THREADS, MIN_BLOCKS = 1;
    float* kept;
    i64 count;
    Chunk<T>* chunks;
    const Chunk<T>* terms;
    i64 rank, ranks;

    DEVICE void run() const {
        Floats<8> total = terms[blockIdx.x].decode();
        for (i64 other = 1; other < ranks; other++) {
            Floats<8> term = terms[other * gridDim.x + blockIdx.x].decode();
            UNROLL for (int i = 0; i < 8; i++) total[i] += term[i];
        }
        i64 chunk = rank * gridDim.x + blockIdx.x, first = chunk * CHUNK + 8 * threadIdx.x;
        Floats<8> lost = chunks[chunk].encode(total);
        UNROLL for (int i = 0; i < 8; i++) {
            if (first + i < count) kept[first + i] += lost[i];
        }
    }
};

template <class T> struct DecodeTotals {
    static constexpr int THREADS = NARROW_THREADS, MIN_BLOCKS = 1;
    float* totals;
    i64 count;
    const Chunk<T>* chunks;

    DEVICE void run() const {
        i64 first = i64(blockIdx.x) * CHUNK + 8 * threadIdx.x;
        Floats<8> own = chunks[blockIdx.x].decode();
        UNROLL for (int i = 0; i < 8; i++) {
            if (first + i < count) totals[first + i] = own[i];
        }
    }
};
