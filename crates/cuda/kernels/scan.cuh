// Running totals along the middle axis of a tensor `[outer, length, inner]`.
//
// Long lines are cut into pieces, whose totals a `Reduce` has made before: "reduce-then-scan" in
// Merrill and Garland, "Single-pass Parallel Prefix Scan with Decoupled Look-back" (2016). Their
// single pass is faster, but the order of its sums depends on timing.
#pragma once
#include "reduce.cuh"

template <class T> struct Scan : AlongAxis<T> {
    using AlongAxis<T>::THREADS;
    using AlongAxis<T>::IN_FLIGHT;
    // `[pieces, lines]`. With one piece it is not read.
    const float* totals;
    u64 reverse;

    DEVICE void run() const {
        Member own = this->member();
        int members = this->members;
        float carry = 0.0f;
        if (gridDim.y > 1) {
            for (u32 piece = own.rank; piece < gridDim.y && own.line < this->lines; piece += members) {
                if (reverse ? piece > blockIdx.y : piece < blockIdx.y) carry += totals[piece * this->lines + own.line];
            }
            carry = over_team<Add, THREADS>(carry, members, own.distance);
        }
        // In each round a thread takes `IN_FLIGHT` positions in a row, behind those of the member before.
        i64 start = blockIdx.y * this->piece, count = i64(own.end) - start;
        auto index = [&](i64 step) { return own.first + (start + (reverse ? count - 1 - step : step)) * this->inner; };
        for (i64 done = 0; done < i64(this->piece); done += IN_FLIGHT * members) {
            i64 step = done + own.rank * IN_FLIGHT;
            float sums[IN_FLIGHT];
            UNROLL for (int i = 0; i < IN_FLIGHT; i++) sums[i] = step + i < count ? widen(this->from[index(step + i)]) : 0.0f;
            UNROLL for (int i = 1; i < IN_FLIGHT; i++) sums[i] += sums[i - 1];
            float before = advance(carry, sums[IN_FLIGHT - 1], own);
            UNROLL for (int i = 0; i < IN_FLIGHT; i++) {
                if (step + i < count) this->to[index(step + i)] = before + sums[i];
            }
        }
    }

    // Returns `carry` plus the values of the earlier members, and adds those of all members to it.
    // Hillis and Steele, "Data Parallel Algorithms" (1986).
    DEVICE float advance(float& carry, float value, const Member& own) const {
        __shared__ float values[THREADS];
        int members = this->members, thread = threadIdx.x;
        for (int reach = 1;; reach *= 2) {
            __syncthreads();
            values[thread] = value;
            __syncthreads();
            if (reach == members) break;
            if (own.rank >= reach) value += values[thread - reach * own.distance];
        }
        float before = own.rank > 0 ? carry + values[thread - own.distance] : carry;
        carry += values[thread + (members - 1 - own.rank) * own.distance];
        return before;
    }
};
