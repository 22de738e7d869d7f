// The graph's elementwise functions, under the names of its ops.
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
UNARY(Exp, expf(x))
UNARY(Log, logf(x))
UNARY(Sqrt, sqrtf(x))
UNARY(Rsqrt, rsqrtf(x))
UNARY(Tanh, tanhf(x))
UNARY(Sigmoid, 1.0f / (1.0f + expf(-x)))
UNARY(Relu, x < 0.0f ? 0.0f : x)
UNARY(Gelu, x * gelu_sigmoid(x))

BINARY(Add, a + b)
BINARY(Sub, a - b)
BINARY(Mul, a * b)
BINARY(Div, a / b)
BINARY(Max, maximum(a, b))
BINARY(Equal, a == b ? 1.0f : 0.0f)
BINARY(Greater, a > b ? 1.0f : 0.0f)
BINARY(Gate, b > 0.0f ? a : 0.0f)
BINARY(GeluGradient, a * gelu_slope(b))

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
