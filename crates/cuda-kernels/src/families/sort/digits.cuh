// Ranks the bytes that a warp holds, for the radix sorts.
#pragma once
#include "common.cuh"

// The lanes of the warp that have the same byte.
DEVICE u32 lanes_with(u32 value) {
    u32 peers = ALL_LANES;
    EACH(bit, 8) {
        asm volatile("{ .reg .pred p; .reg .b32 set; and.b32 set, %1, %2; setp.ne.u32 p, set, 0;"
                     " vote.sync.ballot.b32 set, p, 0xffffffff; @!p not.b32 set, set; and.b32 %0, %0, set; }"
                     : "+r"(peers) : "r"(value), "r"(1u << bit));
    }
    return peers;
}

// How many equal bytes came before this lane's. `counts` has the warp's so far, and takes in these.
DEVICE u32 rank_in_warp(u16* counts, u32 value) {
    const u32 lane = threadIdx.x % 32, peers = lanes_with(value);
    const u32 rank = counts[value] + __popc(peers & ((1u << lane) - 1));
    __syncwarp();
    if (peers >> lane == 1) counts[value] = rank + 1;
    __syncwarp();
    return rank;
}
