// The graph's elementwise functions, under the names of its ops.
//
// A product is `__fmul_rn`, which is never merged into a sum. A term that is computed twice then has
// the same bits both times, so that a row's largest element minus the row's maximum is exactly 0.
#pragma once
#include "prelude.cuh"

#define UNARY(name, value) \
    struct name {          \
        static DEVICE float of(float x) { return value; } \
    };
#define BINARY(name, value) \
    struct name {           \
        static DEVICE float of(float a, float b) { return value; } \
    };

// GELU in its tanh form is x · sigmoid(z), with z = GELU_LINEAR · x + GELU_CUBIC · x³.
constexpr float GELU_LINEAR = 1.5957691216057308f;
constexpr float GELU_CUBIC = GELU_LINEAR * 0.044715f;

DEVICE float gelu_sigmoid(float x) {
    float exponent = x * fmaf(x * x, -GELU_CUBIC * LOG2_E, -GELU_LINEAR * LOG2_E);
    return __fdividef(1.0f, 1.0f + quick_exp2(exponent));
}

DEVICE float gelu_slope(float x) {
    // The slope is flat long before this, and the cube would overflow after.
    x = fabsf(x) > 16.0f ? (x > 0.0f ? 16.0f : -16.0f) : x;
    float sigmoid = gelu_sigmoid(x);
    return fmaf(sigmoid * (1.0f - sigmoid), x * fmaf(x * x, 3.0f * GELU_CUBIC, GELU_LINEAR), sigmoid);
}

UNARY(Detach, x)
UNARY(Neg, -x)
UNARY(Abs, fabsf(x))
UNARY(Floor, floorf(x))
UNARY(Exp, expf(x))
UNARY(Log, logf(x))
UNARY(Sqrt, sqrtf(x))
UNARY(Rsqrt, rsqrtf(x))
UNARY(Sin, sinf(x))
UNARY(Cos, cosf(x))
UNARY(Tanh, tanhf(x))
UNARY(Sigmoid, 1.0f / (1.0f + expf(-x)))
UNARY(Erf, erff(x))
UNARY(Relu, x < 0.0f ? 0.0f : x)
UNARY(Gelu, __fmul_rn(x, gelu_sigmoid(x)))

BINARY(Add, a + b)
BINARY(Sub, a - b)
BINARY(Mul, __fmul_rn(a, b))
BINARY(Div, a / b)
BINARY(Pow, powf(a, b))
BINARY(Max, maximum(a, b))
BINARY(Min, a < b || a != a ? a : b)
BINARY(Equal, a == b ? 1.0f : 0.0f)
BINARY(Greater, a > b ? 1.0f : 0.0f)
BINARY(Gate, b > 0.0f ? a : 0.0f)
BINARY(GeluGradient, __fmul_rn(a, gelu_slope(b)))

struct Select {
    static DEVICE float of(float condition, float yes, float no) { return condition != 0.0f ? yes : no; }
};

template <class T> struct Cast {
    static DEVICE float of(float x) { return widen(narrow<T>(x)); }
};
// This conversion saturates, and makes 0 of NaN.
template <> UNARY(Cast<i32>, widen(__float2int_rz(x)))
template <> UNARY(Cast<u8>, float(min(max(__float2int_rz(x), 0), 255)))
template <> UNARY(Cast<bool>, x != 0.0f ? 1.0f : 0.0f)

// Each function of i32 operands. Sums and products are unsigned, where C++ lets them wrap around.
template <class Function> struct OnIntegers;

#define ON_INTEGERS(name, value)                                     \
    template <> struct OnIntegers<name> {                            \
        static DEVICE auto exact(i32 a, i32 b = 0) { return value; } \
        template <class... Bits> static DEVICE float of(Bits... x) { \
            return widen(exact(narrow<i32>(x)...));                  \
        }                                                            \
    };

struct FloorDiv {
    static DEVICE i32 of(i32 a, i32 b) {
        // Dividing the lowest integer by -1 overflows too.
        if (b == 0 || b == -1) return u32(a) * u32(b);
        return a / b - (a % b != 0 && (a < 0) != (b < 0));
    }
};

ON_INTEGERS(Neg, i32(0u - u32(a)))
ON_INTEGERS(Abs, a < 0 ? i32(0u - u32(a)) : a)
ON_INTEGERS(Add, i32(u32(a) + u32(b)))
ON_INTEGERS(Sub, i32(u32(a) - u32(b)))
ON_INTEGERS(Mul, i32(u32(a) * u32(b)))
ON_INTEGERS(FloorDiv, FloorDiv::of(a, b))
ON_INTEGERS(Max, max(a, b))
ON_INTEGERS(Min, min(a, b))
ON_INTEGERS(Equal, a == b ? 1.0f : 0.0f)
ON_INTEGERS(Greater, a > b ? 1.0f : 0.0f)
template <> struct OnIntegers<Detach> : Detach {};
template <> struct OnIntegers<Select> : Select {};
template <> struct OnIntegers<Cast<i32>> : Detach {};
template <class T> struct OnIntegers<Cast<T>> {
    static DEVICE float of(float x) { return Cast<T>::of(float(narrow<i32>(x))); }
};

// The value that changes no result of a reduction.
template <class Function> DEVICE float neutral();
template <> DEVICE float neutral<Add>() { return 0.0f; }
template <> DEVICE float neutral<Max>() { return -infinity(); }

// What `Function` makes of the values of all lanes of a warp. Every lane gets the same bits.
template <class Function> DEVICE float over_warp(float value) {
    UNROLL for (int distance = WARP / 2; distance > 0; distance /= 2) {
        value = Function::of(value, __shfl_xor_sync(WHOLE_WARP, value, distance));
    }
    return value;
}

// Combines, in a fixed order, the values of `members` threads (a power of two) that are `distance`
// apart, and gives each the result. All `THREADS` threads of the block call it.
template <class Function, int THREADS> DEVICE float over_team(float value, int members, int distance) {
    __shared__ float values[THREADS];
    int own = threadIdx.x, member = own / distance % members;
    __syncthreads();
    values[own] = value;
    for (int half = members / 2; half > 0; half /= 2) {
        __syncthreads();
        if (member < half) values[own] = Function::of(values[own], values[own + half * distance]);
    }
    __syncthreads();
    return values[own - member * distance];
}

// As `over_team` for threads that are neighbours, which within a warp need no barrier.
template <class Function, int THREADS> DEVICE float over_neighbours(float value, int members) {
    __shared__ float of_warps[THREADS / WARP];
    for (int distance = min(members, WARP) / 2; distance > 0; distance /= 2) {
        value = Function::of(value, __shfl_xor_sync(WHOLE_WARP, value, distance));
    }
    if (members <= WARP) return value;
    __syncthreads();
    if (threadIdx.x % WARP == 0) of_warps[threadIdx.x / WARP] = value;
    __syncthreads();
    const float* parts = of_warps + threadIdx.x / members * (members / WARP);
    value = parts[0];
    for (int warp = 1; warp < members / WARP; warp++) value = Function::of(value, parts[warp]);
    return value;
}
