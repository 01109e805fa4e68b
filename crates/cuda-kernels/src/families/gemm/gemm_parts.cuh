// Products of f32 in parts: see parts.cuh.
//
// The weights come lifted and in parts: eight lines of high ones, then the same of low ones. Each thread divides its
// share of A. gemm_groups.cuh computes again the sums that are not finite.
#pragma once
#include "gemm_codes.cuh"
#include "parts.cuh"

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
        const auto weights = [&](int layer, bool low) {
            return u64(b + (2 * layer + low * 8 * LINE)) + PAST_LOW_PARTS;
        };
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
