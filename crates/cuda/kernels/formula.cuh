// Elementwise arithmetic on tensors with any strides. With no arithmetic it is the box copy that
// permutes, slices, joins and converts.
//
// A thread takes `N` neighbours along the last axis. Each line of a formula computes their values
// from earlier lines, and the last line writes them.
#pragma once
#include "functions.cuh"

template <class T, int RANK> struct Strided {
    T* first;
    i64 strides[RANK];

    DEVICE T* at(const i64 (&position)[RANK]) const {
        T* element = first;
        UNROLL for (int axis = 0; axis < RANK; axis++) element += position[axis] * strides[axis];
        return element;
    }
};

#define LINE template <int N, int AXES> DEVICE Floats<N> of(const Floats<N>* lines, const i64 (&position)[AXES]) const

template <class T, int RANK> struct Operand : Strided<const T, RANK> {
    LINE { return load<N>(this->at(position)); }
};

// An operand that is the same all along the last axis.
template <class T, int RANK> struct Stretched : Strided<const T, RANK> {
    LINE { return splat<N>(widen(*this->at(position))); }
};

struct Number {
    Real value;

    LINE { return splat<N>(value); }
};

// A function of the lines with these numbers.
template <class Function, int... FROM> struct Apply {
    i64 unused;

    LINE {
        Floats<N> values;
        UNROLL for (int i = 0; i < N; i++) values[i] = Function::of(lines[FROM][i]...);
        return values;
    }
};

template <class T, int RANK, int FROM> struct Result : Strided<T, RANK> {
    LINE {
        store(this->at(position), lines[FROM]);
        return lines[FROM];
    }
};

template <int NUMBER, class First, class... Rest> struct Lines {
    First first;
    Lines<NUMBER + 1, Rest...> rest;

    template <int N, int RANK> DEVICE void run(Floats<N>* lines, const i64 (&position)[RANK]) const {
        lines[NUMBER] = first.of(lines, position);
        rest.run(lines, position);
    }
};

template <int NUMBER, class Last> struct Lines<NUMBER, Last> {
    Last last;

    template <int N, int RANK> DEVICE void run(Floats<N>* lines, const i64 (&position)[RANK]) const {
        last.of(lines, position);
    }
};

template <int N, int RANK, class... All> struct Formula {
    static constexpr int THREADS = 256, MIN_BLOCKS = 1;
    u64 elements;
    u64 shape[RANK];
    Lines<0, All...> all;

    DEVICE void run() const {
        u64 index = (u64(blockIdx.x) * THREADS + threadIdx.x) * N;
        if (index >= elements) return;
        i64 position[RANK];
        UNROLL for (int axis = RANK - 1; axis > 0; axis--) {
            position[axis] = index % shape[axis];
            index /= shape[axis];
        }
        position[0] = index;
        Floats<N> lines[sizeof...(All)];
        all.run(lines, position);
    }
};
