// Keeps the groups of a convolution apart where tensor cores take several at once.
//
// The weights between the groups of a band are zeros, which make NaN of another group's NaN or infinity. So a sum that
// is NaN is computed again, from its own group alone. Finite data pays for one addition a sum, and integers
// for none. With IN_PARTS the same mends every sum that is not finite, in any product.
#pragma once
#include "gemm_epilogue.cuh"
#include "gemm_image.cuh"

#if IN_PARTS
#include "gemm_parts.cuh"
#endif

#if MENDS_GROUPS || IN_PARTS
DEVICE bool is_spoiled(f32 sum) { return IN_PARTS ? !isfinite(sum) : isnan(sum); }

template <int LOADERS> DEVICE f32 sum_of_own_group(const Io& io, int position, int positions, u32 column) {
    constexpr u32 PER_CHUNK = 16 / sizeof(Element);
    int corner[AXES];
    const u32 start = Gatherer<LOADERS>::locate(io, position, positions, corner);
    constexpr u32 WIDTH = BAND_COLUMNS > 0 ? GROUP_CHANNELS : ~0u;
    const u32 own = column / greater(GROUP_COLUMNS, 1) * GROUP_CHANNELS, line = line_of(column);
    const u32 band = BAND_COLUMNS > 0 ? column / greater(BAND_COLUMNS, 1) * CHANNELS : 0;
    f32 sum = 0.f;
    ROLLED for (u32 chunk = 0; chunk < WEIGHT_STEPS * LINE && !isnan(sum); ++chunk) {
        const u32 step = chunk / LINE;
        const typename Gatherer<LOADERS>::Tap tap(io, band, step, INTERLEAVED, chunk % LINE);
        const u32 first = tap.channel * PER_CHUNK;
        const u32 end = min(first + tap.bytes / u32(sizeof(Element)), own + WIDTH);
        bool inside;
        const auto* pixel = (const Element*)tap.of_row(io, start, corner, inside);
        const Chunk* lines = io.weights + u64(step) * chunks_of(PADDED_COLUMNS);
        ROLLED for (u32 channel = max(first, own); inside && channel < end; ++channel) {
#if IN_PARTS
            const f32 weight = whole_weight(lines, line, chunk % LINE, channel - first);
#else
            const f32 weight = get((const Element*)(lines + swizzled(line, chunk % LINE)) + (channel - first));
#endif
            sum = fmaf(get(pixel + (channel - first)), weight, sum);
        }
    }
    return sum;
}
#endif

// Mends the sums of the slab that starts at `position`.
template <int LOADERS, int GROUPS>
DEVICE void separate_groups(const Io& io, const Slab<GROUPS>& slab, int position, int positions,
                            Sum (&acc)[GROUPS * 16]) {
#if MENDS_GROUPS || IN_PARTS
    f32 all[4] = {};
    EACH(i, GROUPS * 16) if (WHOLE_TILES || slab.column(i / RUN) < io.columns) all[i % 4] += acc[i];
    if (!is_spoiled(all[0] + all[1] + all[2] + all[3])) return;
    ROLLED for (int at = 0; at < 2 * GROUPS * RUN; ++at) {
        // Registers cannot be indexed, so each is compared with the one in hand.
        const int run = at / RUN, place = accumulator(run, at % RUN), column = slab.column(run) + at % RUN;
        const int own_position = position + threadIdx.x % 32 / 4 + run % 2 * 8;
        f32 sum = 0.f;
        EACH(i, GROUPS * 16) sum = i == place ? acc[i] : sum;
        if (!is_spoiled(sum) || run % SPLIT_K != slab.rank || column >= io.columns || own_position >= positions)
            continue;
        sum = sum_of_own_group<LOADERS>(io, own_position, positions, column);
        EACH(i, GROUPS * 16) acc[i] = i == place ? sum : acc[i];
    }
#endif
}
