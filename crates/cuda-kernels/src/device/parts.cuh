// Multiplies f32 on tensor cores with the accuracy of f32, as three TF32 products of high and low parts.
//
// Tensor cores round towards zero, so they only ever sum a few products, the small ones first, and ordinary additions
// take those sums further. Both factors are multiplied by LIFT, so that the parts of the least numbers exist. What is
// then too large, or was not finite, gives a sum that is not finite: a kernel must compute that without tensor cores.
#pragma once
#include "mma.cuh"

constexpr f32 LIFT = PARTS_LIFT;

// Adding a number 2^13 times as large rounds away the 13 bits that TF32 lacks.
DEVICE void divide(f32 whole, u32& high, u32& low) {
    const f32 rounded = fmaf(whole, -8192.f * LIFT, __fmul_rn(whole, 8193.f * LIFT));
    high = __float_as_uint(rounded), low = __float_as_uint(fmaf(whole, LIFT, -rounded));
}

// A thread's four elements of A.
struct Parts {
    u32 high[4], low[4];

    Parts() = default;
    DEVICE explicit Parts(const u32 (&words)[4]) {
        EACH(i, 4) divide(__uint_as_float(words[i]), high[i], low[i]);
    }

    template <int COUNT> static DEVICE void carry(f32* sums, const f32 (&few)[COUNT]) {
        EACH(i, COUNT) sums[i] = fmaf(few[i], 1.f / (LIFT * LIFT), sums[i]);
    }

    // As `Mma::add`, with two words of high parts of B and two of low ones.
    DEVICE void add(f32* sums, const u32 (&b)[4]) const {
        f32 few[4] = {};
        mma<f32>(few, low, b[0], b[1]), mma<f32>(few, high, b[2], b[3]), mma<f32>(few, high, b[0], b[1]);
        carry(sums, few);
    }

    DEVICE void add(f32* sums, f32 b0, f32 b1) const {
        u32 b[4];
        divide(b0, b[0], b[2]), divide(b1, b[1], b[3]);
        add(sums, b);
    }
};
