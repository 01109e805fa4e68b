// How the f32 kernels bring operands of any float type, strides and alignment into shared memory.
#pragma once
#include "common.cuh"

// Fills the first WIDTH columns of a tile: the first `rows` x USED from `read`, and the rest with zeros.
template <u32 WIDTH, u32 USED, bool TRANSPOSED, u32 HEIGHT, u32 STRIDE, class Read>
DEVICE void fill(f32 (&tile)[HEIGHT][STRIDE], i32 rows, Read read) {
    constexpr u32 COUNT = HEIGHT * WIDTH, BATCH = greater(lesser((COUNT + THREADS - 1) / THREADS, 16u), 1u);
    const auto row = [](u32 i) { return TRANSPOSED ? i % HEIGHT : i / greater(WIDTH, 1u); };
    const auto column = [](u32 i) { return TRANSPOSED ? i / HEIGHT : i % greater(WIDTH, 1u); };
    ROLLED for (u32 first = threadIdx.x; first < COUNT; first += BATCH * THREADS) {
        f32 values[BATCH];
        EACH(j, BATCH) {  // Clamped rather than skipped, so that all loads are in flight at once.
            const u32 i = first + j * THREADS;
            values[j] = read(lesser<i32>(row(i), rows - 1), lesser<i32>(column(i), USED - 1));
        }
        EACH(j, BATCH) {
            const u32 i = first + j * THREADS;
            if (i < COUNT) tile[row(i)][column(i)] = i32(row(i)) < rows && column(i) < USED ? values[j] : 0.f;
        }
    }
}
