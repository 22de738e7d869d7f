// What every kernel starts from. It includes nothing, so NVRTC needs no toolkit's headers.
//
// A kernel is a struct whose fields are its arguments, each of 8 bytes. It has `THREADS` (a block is
// one-dimensional), `MIN_BLOCKS` (how many must fit on a multiprocessor) and `run`. The lowering
// names an instance in `KERNEL`, and passes the fields as words.
//
// `stand_in.h` defines `STAND_IN`, and its own versions of what only a GPU has.

#pragma once

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using i32 = int;
using u64 = unsigned long long;
using i64 = long long;

struct bf16 {
    u16 bits;
};
struct f16 {
    u16 bits;
};

#ifndef STAND_IN
#define DEVICE __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define KERNEL(name, words, ...)                                                          \
    static_assert(sizeof(__VA_ARGS__) == 8 * words, "the arguments do not fill the kernel"); \
    extern "C" __global__ void __launch_bounds__(__VA_ARGS__::THREADS, __VA_ARGS__::MIN_BLOCKS) \
        name(const __grid_constant__ __VA_ARGS__ kernel) {                                \
        kernel.run();                                                                     \
    }

// The block's dynamic shared memory, aligned to 1,024 bytes.
DEVICE u8* shared_memory() {
    extern __shared__ __align__(1024) u8 bytes[];
    return bytes;
}

DEVICE u32 pack_bf16(float low, float high) {
    u32 pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

DEVICE u32 pack_f16(float low, float high) {
    u32 pair;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

DEVICE float unpack_f16(u16 bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
}

// Within 2 units in the last place.
DEVICE float quick_exp2(float x) {
    float power;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x));
    return power;
}
#endif

constexpr int WARP = 32;
constexpr u32 WHOLE_WARP = 0xffffffffu;
constexpr float LOG2_E = 1.4426950408889634f;

DEVICE float infinity() { return __uint_as_float(0x7f800000u); }

// The larger, or NaN if either is.
DEVICE float maximum(float a, float b) { return a > b || a != a ? a : b; }

// Kernels hold every element as a float. An i32 keeps its bits there, so that no digit is lost.
DEVICE float widen(float x) { return x; }
DEVICE float widen(i32 x) { return __uint_as_float(x); }
DEVICE float widen(u8 x) { return float(x); }
DEVICE float widen(bf16 x) { return __uint_as_float(u32(x.bits) << 16); }
DEVICE float widen(f16 x) { return unpack_f16(x.bits); }

// Two values as neighbours of the 16-bit type `T`, rounded to the nearest.
template <class T> DEVICE u32 pack(float low, float high);
template <> DEVICE u32 pack<bf16>(float low, float high) { return pack_bf16(low, high); }
template <> DEVICE u32 pack<f16>(float low, float high) { return pack_f16(low, high); }

template <class T> DEVICE T narrow(float x) {
    if constexpr (sizeof(T) == 2) {
        return T{u16(pack<T>(x, 0.0f))};
    } else {
        return T(x);
    }
}
template <> DEVICE i32 narrow<i32>(float x) { return __float_as_uint(x); }

// `N` neighbouring elements, which move in accesses of up to 16 bytes.
template <class T, int N> struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Pack {
    T lanes[N];

    DEVICE T& operator[](int lane) { return lanes[lane]; }
    DEVICE const T& operator[](int lane) const { return lanes[lane]; }
};

template <int N> using Floats = Pack<float, N>;

// The widest plain type that a pack of `BYTES` moves as. Compilers split a struct into its fields.
template <int BYTES> struct Carrier {
    struct alignas(BYTES) Word {
        u32 parts[BYTES / 4];
    };
};
template <> struct Carrier<2> {
    using Word = u16;
};
template <> struct Carrier<1> {
    using Word = u8;
};

// Reads `N` elements as they are stored. `from` is aligned as their pack.
template <int N, class T> DEVICE Pack<T, N> fetch(const T* from) {
    using Word = typename Carrier<alignof(Pack<T, N>)>::Word;
    constexpr int WORDS = sizeof(T) * N / sizeof(Word);
    union {
        Word words[WORDS];
        Pack<T, N> elements;
    } both;
    UNROLL for (int i = 0; i < WORDS; i++) both.words[i] = reinterpret_cast<const Word*>(from)[i];
    return both.elements;
}

template <int N, class T> DEVICE Floats<N> widen(const Pack<T, N>& stored) {
    Floats<N> values;
    UNROLL for (int i = 0; i < N; i++) values[i] = widen(stored[i]);
    return values;
}

template <int N, class T> DEVICE Floats<N> load(const T* from) { return widen(fetch<N>(from)); }

// Left to itself, NVRTC splits a wide store into 4-byte ones for many forms of address.
template <class Word> DEVICE void put_whole(Word* to, const Word& word) {
#ifndef STAND_IN
    if constexpr (sizeof(Word) >= 8) {
        if (__isGlobal(to)) {
            const u32* parts = word.parts;
            u64 address = __cvta_generic_to_global(to);
            if constexpr (sizeof(Word) == 8) {
                asm volatile("st.global.v2.u32 [%0], {%1, %2};"
                             :: "l"(address), "r"(parts[0]), "r"(parts[1]) : "memory");
            } else {
                asm volatile("st.global.v4.u32 [%0], {%1, %2, %3, %4};"
                             :: "l"(address), "r"(parts[0]), "r"(parts[1]), "r"(parts[2]),
                                "r"(parts[3]) : "memory");
            }
            return;
        }
    }
#endif
    *to = word;
}

// Writes `N` elements as they are. `to` is aligned as their pack.
template <int N, class T> DEVICE void put(T* to, const Pack<T, N>& elements) {
    using Word = typename Carrier<alignof(Pack<T, N>)>::Word;
    constexpr int WORDS = sizeof(T) * N / sizeof(Word);
    union {
        Pack<T, N> elements;
        Word words[WORDS];
    } both{elements};
    UNROLL for (int i = 0; i < WORDS; i++) put_whole(reinterpret_cast<Word*>(to) + i, both.words[i]);
}

template <int N, class T> DEVICE void store(T* to, const Floats<N>& values) {
    if constexpr (sizeof(T) == 2 && N > 1) {
        Pack<u32, N / 2> pairs;
        UNROLL for (int i = 0; i < N / 2; i++) pairs[i] = pack<T>(values[2 * i], values[2 * i + 1]);
        put(reinterpret_cast<u32*>(to), pairs);
    } else {
        Pack<T, N> elements;
        UNROLL for (int i = 0; i < N; i++) elements[i] = narrow<T>(values[i]);
        put(to, elements);
    }
}

template <int N> DEVICE Floats<N> splat(float value) {
    Floats<N> values;
    UNROLL for (int i = 0; i < N; i++) values[i] = value;
    return values;
}

// Rows of elements, `pitch` apart. As an argument it is two words.
template <class T> struct Matrix {
    T* first;
    i64 pitch;

    DEVICE T* at(i64 row, i64 column) const { return first + row * pitch + column; }
};

// A real argument. It travels as an f64.
struct Real {
    double value;

    DEVICE operator float() const { return float(value); }
};
