// Pools and their gradients, as heads of a pass over rows.
//
// The loops run to a bound that a window knows when it is compiled, and read a clamped position
// where a region is shorter. A small window's loads then all start at once.
#pragma once
#include "heads.cuh"

#define UNROLL_WINDOW _Pragma("unroll 3")

struct Span {
    int start, length;

    DEVICE int clamped(int i) const { return start + max(min(i, length - 1), 0); }
};

// One axis of `size` pixels, pooled to `pooled`. `span` is the pixels under a pooled position, and
// `cover` the pooled positions over a pixel.
template <int KERNEL, int STRIDE, int PADDING> struct Sliding {
    i64 size, pooled;

    DEVICE Span span(int position) const {
        int start = max(position * STRIDE - PADDING, 0);
        return {start, min(position * STRIDE - PADDING + KERNEL, int(size)) - start};
    }
    DEVICE Span cover(int pixel) const {
        int start = u32(max(pixel + PADDING - KERNEL + STRIDE, 0)) / STRIDE;
        int end = min(int(u32(pixel + PADDING) / STRIDE) + 1, int(pooled));
        return {min(start, int(pooled) - 1), end - start};
    }
    DEVICE int span_bound(Span) const { return KERNEL; }
    DEVICE int cover_bound(Span) const { return (KERNEL + STRIDE - 1) / STRIDE; }
    DEVICE float divisor(Span) const { return KERNEL; }
};

struct Adaptive {
    u64 size, pooled;

    // The parts of `to` that part `position` of `from` touches.
    static DEVICE Span scaled(u64 position, u64 from, u64 to) {
        int start = position * to / from;
        return {start, int(((position + 1) * to + from - 1) / from) - start};
    }
    DEVICE Span span(int position) const { return scaled(position, pooled, size); }
    DEVICE Span cover(int pixel) const { return scaled(pixel, size, pooled); }
    DEVICE int span_bound(Span span) const { return span.length; }
    DEVICE int cover_bound(Span cover) const { return cover.length; }
    DEVICE float divisor(Span span) const { return span.length; }
};

// `relu(normalize(x))`, for a pool that applies it as it loads.
template <int N> struct Activation {
    Norm<N> norm;

    struct Factors {
        typename Norm<N>::Factors norm;

        DEVICE float of(float x, int lane) const { return Relu::of(norm.of(x, lane)); }
    };

    DEVICE Factors start(i64 column) const { return {norm.start(column)}; }
};

template <int N, class T, class Down, class Across, template <int> class Activator> struct Pooling : Link {
    Matrix<const T> images;
    Down down;
    Across across;
    Activator<N> activation;

    DEVICE auto start(i64 column) const { return activation.start(column); }

    // Calls `visit` with each pixel's values and its position in the region. Returns the divisor.
    template <class Factors, class Visit>
    DEVICE float each_pixel(const Factors& factors, i64 row, i64 column, Visit visit) const {
        Pixel at = Pixel::of(row, down.pooled, across.pooled);
        Span lines = down.span(at.down), pixels = across.span(at.across);
        UNROLL_WINDOW for (int line = 0; line < down.span_bound(lines); line++) {
            const T* first = images.at((at.image * down.size + lines.clamped(line)) * across.size, column);
            UNROLL_WINDOW for (int pixel = 0; pixel < across.span_bound(pixels); pixel++) {
                Floats<N> values = load<N>(first + pixels.clamped(pixel) * images.pitch);
                EACH_LANE values[i] = factors.of(values[i], i);
                visit(values, line * pixels.length + pixel, line < lines.length && pixel < pixels.length);
            }
        }
        return down.divisor(lines) * across.divisor(pixels);
    }
};

template <int N, class T, class Down, class Across, template <int> class Activator>
struct AveragePool : Pooling<N, T, Down, Across, Activator> {
    APPLY {
        v = splat<N>(0.0f);
        float share = 1.0f / this->each_pixel(kept, row, column, [&](const Floats<N>& values, int, bool inside) {
            EACH_LANE v[i] += inside ? values[i] : 0.0f;
        });
        EACH_LANE v[i] *= share;
    }
};

template <int N, class T, class Down, class Across, template <int> class Activator, class Position>
struct MaxPool : Pooling<N, T, Down, Across, Activator> {
    Matrix<Position> winners;

    APPLY {
        int best[N] = {};
        v = splat<N>(-infinity());
        this->each_pixel(kept, row, column, [&](const Floats<N>& values, int position, bool inside) {
            EACH_LANE {
                bool wins = inside & ((values[i] > v[i]) | (values[i] != values[i]));
                v[i] = wins ? values[i] : v[i];
                best[i] = wins ? position : best[i];
            }
        });
        Pack<Position, N> positions;
        EACH_LANE positions[i] = best[i];
        put(winners.at(row, column), positions);
    }
};

// Each pixel gathers from the regions that it lies in, so nothing is scattered.
template <int N, class T, class Down, class Across> struct PoolingGradient : Link {
    Matrix<const T> gradient;
    Down down;
    Across across;

    // Calls `visit` with each region's row, the pixel's position in it, and its divisor.
    template <class Visit> DEVICE void each_region(i64 row, Visit visit) const {
        Pixel at = Pixel::of(row, down.size, across.size);
        Span above = down.cover(at.down), beside = across.cover(at.across);
        UNROLL_WINDOW for (int j = 0; j < down.cover_bound(above); j++) {
            Span lines = down.span(above.clamped(j));
            i64 first = (at.image * down.pooled + above.clamped(j)) * across.pooled;
            UNROLL_WINDOW for (int k = 0; k < across.cover_bound(beside); k++) {
                Span pixels = across.span(beside.clamped(k));
                int position = (at.down - lines.start) * pixels.length + at.across - pixels.start;
                bool inside = j < above.length && k < beside.length;
                visit(first + beside.clamped(k), inside ? position : -1, down.divisor(lines) * across.divisor(pixels));
            }
        }
    }
};

template <int N, class T, class Down, class Across> struct AveragePoolGradient : PoolingGradient<N, T, Down, Across> {
    FETCH {
        Floats<N> sums = splat<N>(0.0f);
        this->each_region(row, [&](i64 region, int position, float divisor) {
            Floats<N> values = load<N>(this->gradient.at(region, column));
            float share = 1.0f / divisor;
            EACH_LANE sums[i] += position >= 0 ? values[i] * share : 0.0f;
        });
        return sums;
    }
    APPLY { v = fetched; }
};

template <int N, class T, class Down, class Across, class Position>
struct MaxPoolGradient : PoolingGradient<N, T, Down, Across> {
    Matrix<const Position> winners;

    FETCH {
        Floats<N> sums = splat<N>(0.0f);
        this->each_region(row, [&](i64 region, int position, float) {
            Floats<N> values = load<N>(this->gradient.at(region, column));
            Pack<Position, N> best = ::fetch<N>(winners.at(region, column));
            EACH_LANE sums[i] += best[i] == position ? values[i] : 0.0f;
        });
        return sums;
    }
    APPLY { v = fetched; }
};
