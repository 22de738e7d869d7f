// Formulas, as `formula.rs` in the graph's crate defines them, on tensors with any strides. With no
// arithmetic a formula is the box copy that permutes, slices, pads, joins and converts.
//
// A thread takes `N` neighbouring columns of a row. Each *line* is a link as in `rows.cuh`, whose `v`
// is the array of all terms: it computes term `AT` from earlier ones, or writes term `FROM`. The
// indices are constants, so the array lives in registers. All loads come before the first store,
// which lets a result take an operand's place.
//
// The same lines run in three ways: alone, as a stage of a pass, and with reductions along each row.
#pragma once
#include "rows.cuh"

// A row's number is a position along `AXES` axes. A stride is 0 where a tensor broadcasts.
template <class T, int AXES> struct Strided {
    T* first;
    i64 column_stride;
    u64 sizes[AXES];
    i64 strides[AXES];

    DEVICE T* start_of(u64 row) const {
        T* element = first;
        UNROLL for (int axis = AXES - 1; axis > 0; axis--) {
            element += row % sizes[axis] * strides[axis];
            row /= sizes[axis];
        }
        return element + row * strides[0];
    }

    // Columns that move together are neighbours in memory.
    template <int N> DEVICE T* at(i64 row, i64 column) const {
        return start_of(row) + (N > 1 ? column : column * column_stride);
    }
};

template <int N, int AT, class T, int AXES> struct Operand : Link {
    Strided<const T, AXES> tensor;

    FETCH { return ::fetch<N>(tensor.template at<N>(row, column)); }
    APPLY { v[AT] = widen(fetched); }
};

// An operand that is the same all along each row.
template <int N, int AT, class T, int AXES> struct RowOperand : Link {
    Strided<const T, AXES> tensor;

    FETCH { return *tensor.start_of(row); }
    APPLY { v[AT] = splat<N>(widen(fetched)); }
};

// An operand that is the same in all rows, which a thread that walks down them loads once.
template <int N, class Line> struct Invariant : Line {
    DEVICE auto start(i64 column) const { return Line::fetch(Nothing{}, 0, column); }
    FETCH { return Nothing{}; }
    APPLY { Line::apply(v, kept, kept, row, column); }
};

// An i32 or an f32.
template <int N, int AT> struct Constant : Link {
    u64 bits;

    APPLY { v[AT] = splat<N>(__uint_as_float(u32(bits))); }
};

template <int N, int AT, class Function, int... FROM> struct Apply : Link {
    i64 unused;

    APPLY { EACH_LANE v[AT][i] = Function::of(v[FROM][i]...); }
};

template <int N, int FROM, class T, int AXES> struct Result : Link {
    Strided<T, AXES> tensor;

    APPLY { store(tensor.template at<N>(row, column), v[FROM]); }
};

// A result with one value for each row.
template <int N, int FROM, class T, int AXES> struct RowResult : Link {
    Strided<T, AXES> tensor;

    APPLY {
        if (column == 0) *tensor.start_of(row) = narrow<T>(v[FROM][0]);
    }
};

// Hands one term to a stage of a pass, such as a `Sum`.
template <int N, int FROM, class Stage> struct OfTerm : Stage {
    APPLY { Stage::apply(v[FROM], kept, fetched, row, column); }
};

template <class Lines, class Terms> DEVICE void run_lines(const Lines& lines, Terms& terms, i64 row, i64 column) {
    auto kept = lines.start(column);
    lines.apply(terms, kept, lines.fetch(kept, row, column), row, column);
}

// A thread for each `N` elements.
template <int N, int TERMS, class Lines> struct Formula {
    static constexpr int THREADS = 256, MIN_BLOCKS = 1;
    u64 rows, columns;
    Lines lines;

    DEVICE void run() const {
        u64 index = (u64(blockIdx.x) * THREADS + threadIdx.x) * N;
        if (index >= rows * columns) return;
        u64 row = rows == 1 ? 0 : index / columns;
        Floats<N> terms[TERMS];
        run_lines(lines, terms, row, index - row * columns);
    }
};

// A link of a pass. The running value is term `RUNNING`, unless that is -1, and the last term is the next.
template <int N, int TERMS, int RUNNING, class Lines> struct FormulaStage : Lines {
    APPLY {
        Floats<N> terms[TERMS];
        if constexpr (RUNNING >= 0) terms[RUNNING] = v;
        Lines::apply(terms, kept, fetched, row, column);
        v = terms[TERMS - 1];
    }
};

// Term `AT` is what `Function` makes of term `FROM` over a row. During its sweep it holds each lane's part.
template <int N, int AT, class Function, int FROM> struct Reduction {
    static DEVICE void start(Floats<N>* terms) { terms[AT] = splat<N>(neutral<Function>()); }
    static DEVICE void take(Floats<N>* terms) { EACH_LANE terms[AT][i] = Function::of(terms[AT][i], terms[FROM][i]); }
    static DEVICE void finish(Floats<N>* terms, int members) {
        float own = neutral<Function>();
        EACH_LANE own = Function::of(own, terms[AT][i]);
        terms[AT] = splat<N>(over_neighbours<Function, ROWS_THREADS>(own, members));
    }
};

// Reductions that do not depend on each other, and so share one walk along the row.
template <class... Reductions> struct Sweep {
    template <class Kernel, class Terms> static DEVICE void run(const Kernel& kernel, Terms& terms, u64 row) {
        (Reductions::start(terms), ...);
        kernel.each_column(terms, row, [&](int column) { (Reductions::take(terms), ...); });
        (Reductions::finish(terms, kernel.members), ...);
    }
};

// A team of `members` threads takes each row. It walks along the row for each sweep, and once more
// to write the results. Only the first walk reads from memory, and the others from the cache. Every
// walk names all lines, and the compiler drops those that it does not need.
template <int N, int TERMS, class Lines, class Results, class... Sweeps> struct RowFormula {
    static constexpr int THREADS = ROWS_THREADS, MIN_BLOCKS = 2;
    u64 rows, columns, members, backwards;
    Lines lines;
    Results results;

    DEVICE void run() const {
        // A team that is past the last row has no columns, but still meets the others at each barrier.
        u64 row = u64(blockIdx.x) * (THREADS / u32(members)) + threadIdx.x / u32(members);
        if (backwards) row = rows - 1 - row;
        Floats<N> terms[TERMS] = {};
        (Sweeps::run(*this, terms, row), ...);
        each_column(terms, row, [&](int column) { run_lines(results, terms, row, column); });
    }

    template <class Terms, class Visit> DEVICE void each_column(Terms& terms, u64 row, Visit visit) const {
        int end = row < rows ? int(columns) : 0;
        for (int column = threadIdx.x % u32(members) * N; column < end; column += int(members) * N) {
            run_lines(lines, terms, row, column);
            visit(column);
        }
    }
};
