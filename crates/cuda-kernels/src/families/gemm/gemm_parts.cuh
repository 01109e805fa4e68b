// Multiplies f32 on tensor cores with the accuracy and the range of f32, as three TF32 products of high and low parts.
//
// The weights come in parts: eight lines of high ones, then the same of low ones. Each thread divides its share of A.
// Tensor cores round towards zero, so they only ever sum a few products, the small ones first, and ordinary additions
// take those sums further.
//
// Both matrices are multiplied by LIFT, so that the parts of the least numbers exist. What is then too large, or was not
// finite, gives a sum that is not finite, and gemm_groups.cuh computes that again without tensor cores.
#pragma once
#include "gemm_codes.cuh"
#include "mma.cuh"

// Four elements of A.
struct Parts {
    u32 high[4], low[4];

    Parts() = default;
    // Adding a number 2^13 times as large rounds away the 13 bits that TF32 lacks.
    DEVICE explicit Parts(const u32 (&words)[4]) {
        EACH(i, 4) {
            const f32 whole = __uint_as_float(words[i]);
            const f32 rounded = fmaf(whole, -8192.f * LIFT, __fmul_rn(whole, 8193.f * LIFT));
            high[i] = __float_as_uint(rounded), low[i] = __float_as_uint(fmaf(whole, LIFT, -rounded));
        }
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
};

// A weight of a step's lines. One that has no parts has NaN and itself in their place.
DEVICE f32 whole_weight(const Chunk* lines, u32 line, u32 chunk, u32 element) {
    const f32* high = (const f32*)(lines + swizzled(line + line / 8 * 8, chunk)) + element;
    const f32 low = high[8 * LINE * 4];
    return isnan(*high) ? low : (*high + low) * (1.f / LIFT);
}

#ifdef CONSUMERS
#include "pipeline.cuh"

// As `multiply_stages`, for the slab from line `row` of A. Two warpgroups take turns at every step, so that one divides
// and adds while the other multiplies.
template <class Stage, int LENGTH, int SHARERS, int COUNT>
DEVICE void multiply_parts(Ring<LENGTH, SHARERS>& ring, const Stage (&stages)[LENGTH], Cursor<LENGTH>& at, int steps,
                           int row, f32 (&sums)[COUNT]) {
    constexpr int TURNS = 14, LAYERS = LINE / 2;
    constexpr u64 PAST_LOW_PARTS = u64(8 * LINE) << 32;
    const u32 lane = threadIdx.x % 32, own = 16 * swizzled(row + lane % 16, lane / 16), group = row / 64;
    f32 few[COUNT];
    EACH(i, COUNT) sums[i] = 0.f;
    if (group == 1) arrive_at<2 * WARPGROUP>(TURNS);
    ROLLED for (int step = 0; step < steps; ++step, at.advance()) {
        ring.await(at);
        Parts a[LAYERS];
        EACH(i, LAYERS) {
            u32 words[4];
            load_matrices(words, shared_address(stages[at.stage].a) + (own ^ 32 * i));
            a[i] = Parts(words);
        }
        const Descriptor b = descriptor(shared_address(stages[at.stage].b));
        const auto weights = [&](int layer, bool low) { return u64(b + (2 * layer + low * 8 * LINE)) + PAST_LOW_PARTS; };
        EACH(i, LAYERS) pin(a[i].high), pin(a[i].low);
        if (CONSUMERS == 2) sync_at<2 * WARPGROUP>(TURNS + group);
        wgmma_fence();
        EACH(i, LAYERS) Io::wgmma_parts(few, a[i].low, weights(i, false), i > 0);
        EACH(i, LAYERS) Io::wgmma_parts(few, a[i].high, weights(i, true), true);
        EACH(i, LAYERS) Io::wgmma_parts(few, a[i].high, weights(i, false), true);
        wgmma_commit();
        if (CONSUMERS == 2 && (group == 0 || step + 1 < steps)) arrive_at<2 * WARPGROUP>(TURNS + 1 - group);
        wgmma_wait<0>();
        pin(few);
        ring.release(at.stage);
        Parts::carry(sums, few);
    }
}
#endif
