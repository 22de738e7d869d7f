// Layer norm, which is RMS norm unless it is `CENTERED`. A warp takes each row, and reads it again from the cache for each pass.
#pragma once
#include "sums.cuh"

template <int N, class T, bool CENTERED> struct RowWise {
    static constexpr int THREADS = 256, MIN_BLOCKS = 4;
    Matrix<const T> x;
    const float* weight;
    i64 rows, columns, backwards;
    Real epsilon;

    // Past the end for a warp that has none.
    DEVICE u64 own_row() const {
        u64 row = u64(blockIdx.x) * (THREADS / WARP) + threadIdx.x / WARP;
        return backwards ? rows - 1 - row : row;
    }

    template <class Visit> DEVICE void each_column(Visit visit) const {
        for (int column = threadIdx.x % WARP * N; column < int(columns); column += WARP * N) visit(column);
    }

    DEVICE float mean_of(float part) const { return over_warp<Add>(part) / float(columns); }

    DEVICE float row_mean(i64 row) const {
        if (!CENTERED) return 0.0f;
        float sum = 0.0f;
        each_column([&](int column) {
            Floats<N> values = load<N>(x.at(row, column));
            EACH_LANE sum += values[i];
        });
        return mean_of(sum);
    }
};

template <int N, class T, class Y, bool CENTERED, bool BIASED> struct LayerNorm : RowWise<N, T, CENTERED> {
    const float* bias;
    Matrix<Y> y;

    DEVICE void run() const {
        u64 row = this->own_row();
        if (row >= this->rows) return;
        float mean = this->row_mean(row), squares = 0.0f;
        this->each_column([&](int column) {
            Floats<N> values = load<N>(this->x.at(row, column));
            EACH_LANE squares = fmaf(values[i] - mean, values[i] - mean, squares);
        });
        float scale = rsqrtf(this->mean_of(squares) + this->epsilon);
        this->each_column([&](int column) {
            Floats<N> values = load<N>(this->x.at(row, column));
            Floats<N> weights = load<N>(this->weight + column), biases = BIASED ? load<N>(bias + column) : splat<N>(0.0f);
            EACH_LANE values[i] = fmaf((values[i] - mean) * scale, weights[i], biases[i]);
            store(y.at(row, column), values);
        });
    }
};

// What the gradient needs of each row, with `n = (x − mean) · scale` and `g = dy · weight`.
enum RowFigure { MEAN, SCALE, MEAN_OF_G, MEAN_OF_G_TIMES_N, ROW_FIGURES };

template <int N, class T, class Gradient, bool CENTERED, bool BIASED>
struct LayerNormFigures : RowWise<N, T, CENTERED> {
    Matrix<const Gradient> dy;
    float* figures;

    DEVICE void run() const {
        u64 row = this->own_row();
        if (row >= this->rows) return;
        float mean = this->row_mean(row), squares = 0.0f, plain = 0.0f, centered = 0.0f;
        this->each_column([&](int column) {
            Floats<N> values = load<N>(this->x.at(row, column)), slopes = load<N>(dy.at(row, column));
            Floats<N> weights = load<N>(this->weight + column);
            EACH_LANE {
                float distance = values[i] - mean, g = slopes[i] * weights[i];
                squares = fmaf(distance, distance, squares);
                plain += g;
                centered = fmaf(g, distance, centered);
            }
        });
        float scale = rsqrtf(this->mean_of(squares) + this->epsilon);
        Floats<ROW_FIGURES> all{{mean, scale, CENTERED ? this->mean_of(plain) : 0.0f, this->mean_of(centered) * scale}};
        if (threadIdx.x % WARP == 0) store(figures + row * ROW_FIGURES, all);
    }
};

// The head that makes `dx` from those figures, and sums the gradients of the weight and of any bias.
template <int N, class T, class Gradient, bool BIASED> struct LayerNormGradient : Link {
    Matrix<const T> x;
    Matrix<const Gradient> dy;
    const float* figures;
    Vector weight;
    Parts<BIASED ? 2 : 1> parts;

    struct Sums {
        Floats<N> weight, for_weight, for_bias;
    };
    struct Row {
        Pack<T, N> x;
        Pack<Gradient, N> dy;
        Floats<ROW_FIGURES> figures;
    };

    DEVICE Sums start(i64 column) const { return {weight.at<N>(column), splat<N>(0.0f), splat<N>(0.0f)}; }
    FETCH {
        return Row{::fetch<N>(x.at(row, column)), ::fetch<N>(dy.at(row, column)), load<ROW_FIGURES>(figures + row * ROW_FIGURES)};
    }
    APPLY {
        const auto& figures = fetched.figures;
        EACH_LANE {
            float n = (widen(fetched.x[i]) - figures[MEAN]) * figures[SCALE], slope = widen(fetched.dy[i]);
            kept.for_weight[i] = fmaf(slope, n, kept.for_weight[i]);
            kept.for_bias[i] += slope;
            // Rounded as it was for its mean, so that equal values cancel.
            float g = __fmul_rn(slope, kept.weight[i]);
            v[i] = (g - figures[MEAN_OF_G] - n * figures[MEAN_OF_G_TIMES_N]) * figures[SCALE];
        }
    }
    FINISH {
        parts.sum(0, kept.for_weight, tile);
        if constexpr (BIASED) parts.sum(1, kept.for_bias, tile);
    }
};
