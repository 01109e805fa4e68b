// Compilers before CUDA 12.4 have no wgmma for unsigned times signed bytes. There each warp does its part of one with
// mma.sync, which is slower and has the same sums in the same registers.
#pragma once
#include "hopper.cuh"
#include "mma.cuh"

template <class Sum, int COUNT>
DEVICE void wgmma_by_warps(Sum (&sums)[COUNT], Descriptor a, Descriptor b, bool accumulate) {
    extern __shared__ __align__(1024) char memory[];
    const auto address = [](Descriptor of, u32 line, u32 chunk) {
        const u32 at = (of.low & 0x3FFF) + line * LINE + chunk;
        return (shared_address(memory) & ~0x3FFFF) + 16 * (at ^ at / LINE % 8);
    };
    const u32 lane = threadIdx.x % 32;
    u32 rows[4], columns[4];
    load_matrices(rows, address(a, threadIdx.x / 32 % 4 * 16 + lane % 16, lane / 16));
    if (!accumulate) EACH(i, COUNT) sums[i] = 0;
    EACH(j, COUNT / 8) {
        load_matrices(columns, address(b, 16 * j + lane % 8 + lane / 16 * 8, lane / 8 % 2));
        EACH(h, 2) Mma<Element, WeightOf<Element>>::add(sums + 8 * j + 4 * h, rows, columns[2 * h], columns[2 * h + 1]);
    }
}

template <class Sums> DEVICE void multiply_tiles(Sums& sums, Descriptor a, Descriptor b, bool accumulate) {
    if constexpr (same<Element, u8> && __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ < 1204) {
        wgmma_by_warps(sums, a, b, accumulate);
    } else {
        Io::wgmma(sums, a, b, accumulate);
    }
}
