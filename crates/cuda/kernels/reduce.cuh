// Sums and maxima along the middle axis of a tensor `[outer, length, inner]`.
#pragma once
#include "functions.cuh"

// A tensor whose elements are asked for by their row-major index.
template <class T> struct Flat {
    Matrix<T> matrix;
    u64 columns;

    DEVICE T& operator[](u64 index) const {
        return matrix.pitch == columns ? matrix.first[index] : *matrix.at(index / columns, index % columns);
    }
};

template <class Function> DEVICE float neutral();
template <> DEVICE float neutral<Add>() { return 0.0f; }
template <> DEVICE float neutral<Max>() { return -infinity(); }

// A team of `members` threads makes each result. The grid's second axis cuts the length into
// pieces, each with results of its own.
template <class Function, class T> struct Reduce {
    static constexpr int THREADS = 256, MIN_BLOCKS = 4, IN_FLIGHT = 4;
    Flat<const T> from;
    Flat<float> to;
    u64 results, length, inner, members, piece;

    DEVICE void run() const {
        // Neighbouring threads read neighbouring elements.
        int teams = THREADS / int(members), distance = inner == 1 ? 1 : teams;
        int member = threadIdx.x / distance % int(members);
        u64 result = u64(blockIdx.x) * teams + (inner == 1 ? threadIdx.x / int(members) : threadIdx.x % teams);
        u64 first = result / inner * length * inner + result % inner;
        u64 end = result < results ? min(length, (blockIdx.y + 1) * piece) : 0;
        float value = neutral<Function>();
        for (u64 at = blockIdx.y * piece + member; at < end; at += IN_FLIGHT * members) {
            float terms[IN_FLIGHT];
            UNROLL for (int i = 0; i < IN_FLIGHT; i++) {
                u64 along = at + i * members;
                terms[i] = along < end ? widen(from[first + along * inner]) : neutral<Function>();
            }
            value = Function::of(value, Function::of(Function::of(terms[0], terms[1]), Function::of(terms[2], terms[3])));
        }
        value = over_team<Function, THREADS>(value, members, distance);
        if (member == 0 && result < results) to[blockIdx.y * results + result] = value;
    }
};
