// The simple heads of a pass over rows.
#pragma once
#include "rows.cuh"

template <int N, class T> struct Load : Reading<N, T> {
    APPLY { v = widen(fetched); }
};

// The tables lie one below the other, and each has `ids_per_table` of the ids.
template <int N, class T> struct Gather : Link {
    Matrix<const T> tables;
    const i32* ids;
    // A table may be a part, and other ids then get zeros.
    i64 first_id;
    u64 rows, ids_per_table;

    DEVICE bool holds(i64 row) const { return u64(ids[row] - first_id) < rows; }
    FETCH {
        // An embedding has one table, and is spared the division.
        u64 table = u64(row) < ids_per_table ? 0 : row / ids_per_table;
        return ::fetch<N>(tables.at(table * rows + (holds(row) ? ids[row] - first_id : 0), column));
    }
    APPLY {
        v = widen(fetched);
        if (!holds(row)) EACH_LANE v[i] = 0.0f;
    }
};

constexpr u64 GOLDEN_RATIO = 0x9e3779b97f4a7c15ull;

// One step of SplitMix64.
DEVICE u64 mix(u64 state) {
    u64 z = state + GOLDEN_RATIO;
    z = (z ^ (z >> 30)) * 0xbf58476d1ce4e5b9ull;
    z = (z ^ (z >> 27)) * 0x94d049bb133111ebull;
    return z ^ (z >> 31);
}

// The same numbers as the graph's `Uniform::draw`.
template <int N> struct Uniform : Link {
    const u32* counter;
    i64 counter_words, columns;
    u64 stream, first;

    DEVICE u64 start(i64 column) const {
        u64 key = mix(stream);
        for (i64 word = 0; word < counter_words; word++) key = mix(key ^ counter[word]);
        return key + first * GOLDEN_RATIO;
    }
    APPLY { EACH_LANE v[i] = float(u32(mix(kept + (row * columns + column + i) * GOLDEN_RATIO) >> 40)) * 0x1p-24f; }
};

// A row of images `[n, h, w, c]` as a place.
struct Pixel {
    i64 image;
    int down, across;

    static DEVICE Pixel of(u64 row, u64 height, u64 width) {
        u64 line = row / width, image = line / height;
        return {i64(image), int(line - image * height), int(row - line * width)};
    }
};
