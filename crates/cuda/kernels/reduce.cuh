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

// A thread's place in its team, whose members are `distance` threads apart.
struct Member {
    int rank, distance;
    // The team's line, the index of that line's first element, and the end of the block's piece of
    // it. A team that is past the last line has an end of 0.
    u64 line, first, end;
};

// A team of `members` threads takes each of the `outer · inner` lines along the axis. The grid's second
// axis cuts the lines into pieces.
template <class T> struct AlongAxis {
    static constexpr int THREADS = 256, MIN_BLOCKS = 4, IN_FLIGHT = 4;
    Flat<const T> from;
    Flat<float> to;
    u64 lines, length, inner, members, piece;

    // Neighbouring threads read neighbouring elements.
    DEVICE Member member() const {
        int teams = THREADS / int(members), distance = inner == 1 ? 1 : teams;
        u64 line = u64(blockIdx.x) * teams + (inner == 1 ? threadIdx.x / int(members) : threadIdx.x % teams);
        u64 end = line < lines ? min(length, (blockIdx.y + 1) * piece) : 0;
        return {int(threadIdx.x) / distance % int(members), distance, line, line / inner * length * inner + line % inner, end};
    }
};

// Each piece has results of its own: `[pieces, lines]`.
template <class Function, class T> struct Reduce : AlongAxis<T> {
    using AlongAxis<T>::THREADS;
    using AlongAxis<T>::IN_FLIGHT;

    DEVICE void run() const {
        Member own = this->member();
        float value = neutral<Function>();
        for (u64 at = blockIdx.y * this->piece + own.rank; at < own.end; at += IN_FLIGHT * this->members) {
            float terms[IN_FLIGHT];
            UNROLL for (int i = 0; i < IN_FLIGHT; i++) {
                u64 along = at + i * this->members;
                terms[i] = along < own.end ? widen(this->from[own.first + along * this->inner]) : neutral<Function>();
            }
            value = Function::of(value, Function::of(Function::of(terms[0], terms[1]), Function::of(terms[2], terms[3])));
        }
        value = over_team<Function, THREADS>(value, this->members, own.distance);
        if (own.rank == 0 && own.line < this->lines) this->to[blockIdx.y * this->lines + own.line] = value;
    }
};
