// The optimisers' steps, as the last stage of a gradient's epilogue.
#pragma once
#include "rows.cuh"

// What changes from step to step.
struct StepScalars {
    const float *gradient_scale, *learning_rate, *momentum;
    const i32* step;
};

DEVICE bool skips_the_step(float gradient_scale) {
    return !(fabsf(gradient_scale) > 0.0f && fabsf(gradient_scale) < infinity());
}

// The parameter and its moments. Their next places are usually the same.
template <int N, int STATES> struct Updating : Link {
    Matrix<const float> states[STATES];
    Matrix<float> next[STATES];
    StepScalars scalars;
    // The multiple of the parameter that is added to its gradient.
    Real coupled_decay;

    struct States {
        Floats<N> of[STATES];
    };

    FETCH {
        States old;
        UNROLL for (int state = 0; state < STATES; state++) old.of[state] = load<N>(states[state].at(row, column));
        return old;
    }

    DEVICE void write(const States& values, i64 row, i64 column) const {
        UNROLL for (int state = 0; state < STATES; state++) store(next[state].at(row, column), values.of[state]);
    }
};

template <int N, bool MOMENTUM, bool NESTEROV> struct Sgd : Updating<N, 1 + MOMENTUM> {
    struct Factors {
        float gradient_scale, decay, step_size, momentum;
    };

    DEVICE Factors start(i64 column) const {
        const StepScalars& scalars = this->scalars;
        return {*scalars.gradient_scale, this->coupled_decay, -*scalars.learning_rate, *scalars.momentum};
    }
    APPLY {
        auto states = fetched;
        if (skips_the_step(kept.gradient_scale)) return this->write(states, row, column);
        EACH_LANE {
            float& weight = states.of[0][i];
            float direction = fmaf(weight, kept.decay, v[i] * kept.gradient_scale);
            if constexpr (MOMENTUM) {
                float velocity = states.of[1][i] = fmaf(states.of[1][i], kept.momentum, direction);
                direction = NESTEROV ? fmaf(velocity, kept.momentum, direction) : velocity;
            }
            weight = fmaf(direction, kept.step_size, weight);
        }
        this->write(states, row, column);
    }
};

// `pow` would take hundreds of f64 operations, which most GPUs are slow at.
DEVICE double power(double base, u32 exponent) {
    double product = 1.0;
    for (; exponent > 0; exponent /= 2, base *= base) product *= exponent % 2 ? base : 1.0;
    return product;
}

template <int N> struct Adam : Updating<N, 3> {
    double beta2, epsilon, decoupled_decay;

    struct Factors {
        float gradient_scale, decay, step_size, take_mean, keep_square, take_square, correction, epsilon, shrink;
    };

    DEVICE Factors start(i64 column) const {
        const StepScalars& scalars = this->scalars;
        double rate = *scalars.learning_rate, beta1 = *scalars.momentum;
        return {*scalars.gradient_scale,
                this->coupled_decay,
                -float(rate) / float(1.0 - power(beta1, *scalars.step)),
                float(1.0 - beta1),
                float(beta2),
                float(1.0 - beta2),
                1.0f / sqrtf(float(1.0 - power(beta2, *scalars.step))),
                float(epsilon),
                float(1.0 - rate * decoupled_decay)};
    }
    APPLY {
        auto states = fetched;
        if (skips_the_step(kept.gradient_scale)) return this->write(states, row, column);
        EACH_LANE {
            float &weight = states.of[0][i], &mean = states.of[1][i], &square = states.of[2][i];
            float gradient = fmaf(weight, kept.decay, v[i] * kept.gradient_scale);
            mean = fmaf(gradient - mean, kept.take_mean, mean);
            square = fmaf(gradient * gradient, kept.take_square, square * kept.keep_square);
            float direction = mean / fmaf(sqrtf(square), kept.correction, kept.epsilon);
            weight = fmaf(direction, kept.step_size, weight * kept.shrink);
        }
        this->write(states, row, column);
    }
};
