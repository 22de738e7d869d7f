// The stages of an epilogue that need no other row. `fused.rs` in the graph's crate defines them.
#pragma once
#include "rows.cuh"

template <int N> struct Normalize : Link {
    Norm<N> norm;

    DEVICE auto start(i64 column) const { return norm.start(column); }
    APPLY { EACH_LANE v[i] = kept.of(v[i], i); }
};

template <int N, class Function> struct Alone : Link {
    i64 unused;

    APPLY { EACH_LANE v[i] = Function::of(v[i]); }
};

template <int N, class Function> struct WithVector : Link {
    Vector vector;

    DEVICE auto start(i64 column) const { return vector.at<N>(column); }
    APPLY { EACH_LANE v[i] = Function::of(v[i], kept[i]); }
};

template <int N, class Function, class T, template <int> class Normalizer> struct WithTensor : Reading<N, T> {
    Normalizer<N> norm;

    DEVICE auto start(i64 column) const { return norm.start(column); }
    APPLY { EACH_LANE v[i] = Function::of(v[i], kept.of(widen(fetched[i]), i)); }
};

template <int N, class T> struct AddScaled : Reading<N, T> {
    Vector scale;

    DEVICE auto start(i64 column) const { return scale.at<N>(column); }
    APPLY { EACH_LANE v[i] = fmaf(widen(fetched[i]), kept[i], v[i]); }
};

template <int N, class T> struct Store : Link {
    Matrix<T> tensor;

    APPLY { store(tensor.at(row, column), v); }
};
