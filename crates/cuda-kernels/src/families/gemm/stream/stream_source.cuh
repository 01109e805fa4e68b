// Where the weights of a tile of gemm_stream.cu lie, and how a warp copies one step of them into its slot.
//
// Packed weights are those of the other product kernels. IN_PLACE ones are f32 as the model has them, which are
// contiguous ALONG_DEPTH or else along the columns.
#pragma once
#include "gemm_codes.cuh"

// With no branch, which would keep the work on addresses inside the loops.
DEVICE void copy_chunk_if(bool wanted, u32 to, const void* from, u32 bytes = 16) {
#if __CUDA_ARCH__ >= 800
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %3, 0; @p cp.async.cg.shared.global [%0], [%1], 16, %2; }"
                 ::"r"(to), "l"(from), "r"(bytes), "r"(u32(wanted)) : "memory");
#else
    if (wanted) copy_chunk(to, from, bytes);
#endif
}

#if IN_PLACE
// A lane has four columns by four positions of the depth, as the chunks `32 * i + lane` of the slot.
struct Source {
    const f32* first;
    u32 stride;
    int left;

    static DEVICE u32 quad() { return ALONG_DEPTH ? threadIdx.x % 32 / 8 : threadIdx.x % 4; }
    static DEVICE u32 chunk() { return ALONG_DEPTH ? threadIdx.x % 8 : threadIdx.x % 32 / 4; }

    DEVICE void move_to(const Io& io, u32 tile) {
#define MEMBER(number, from, columns, gated)                                                                  \
    if (int(tile) >= from) {                                                                                  \
        const u32 own = (tile - from) * 4 + quad(), apart = greater(Io::apart##number, 1);                    \
        const u32 pair = 4 * (own >> gated), column = gated ? pair + pair / apart * apart : pair;             \
        left = columns - 4 * int(own), stride = Io::stride##number;                                           \
        first = io.weights##number + Io::weights_start##number;                                               \
        if (gated && own % 2) first = io.partner##number + Io::partner_start##number;                         \
        if (left > 0) first += u64(column) * (ALONG_DEPTH ? stride : 1);                                      \
    }
        EACH_MEMBER
#undef MEMBER
    }

    DEVICE void copy(u32 to, u32 step, bool wanted) const {
        const u32 k = (step * LINE + chunk()) * 4;
        EACH(i, 4) {
            const bool inside = left > (ALONG_DEPTH ? i : 0) && k + (ALONG_DEPTH ? 0 : i) < DEPTH_BYTES / 4;
            const u64 at = ALONG_DEPTH ? u64(i) * stride + k : u64(k + i) * stride;
            copy_chunk_if(wanted, to + 16 * (32 * i + threadIdx.x % 32), first + (inside ? at : 0), inside ? 16 : 0);
        }
    }
};
#else
// As lines, a step is four pieces of four lines, 8 lines apart: see gemm_epilogue.cuh. The slot has them by column.
struct Source {
    const Chunk* first;
    u32 stride, half;
    int last_shift = 0;

    DEVICE void move_to(const Io& io, u32 tile) {
        u32 own;
#define MEMBER(number, from, columns, gated)                                                                           \
    if (int(tile) >= from) {                                                                                           \
        first = io.weights##number, own = tile - from, stride = ceil_div(columns, PERMUTED_COLUMNS) * 2 * RECORD;      \
        last_shift = tail_shift<Io::tail_sharers##number>(own / 2);                                                    \
    }
        EACH_MEMBER
#undef MEMBER
        half = own % 2;
        first += CODED ? own * RECORD : own / 2 * 2 * RECORD + half * 4 * LINE;
    }

    DEVICE const Chunk* piece(u32 step, int number) const {
        return first + u64(step) * stride + (step == STEPS - 1 ? last_shift : 0) + number * 8 * LINE;
    }

    DEVICE void copy(u32 to, u32 step, bool wanted) const {
        const u32 lane = threadIdx.x % 32, line = lane / LINE, chunk = lane % LINE;
        if constexpr (CODED) {
            EACH(i, ceil_div(RECORD, 32)) {
                const u32 at = 32 * i + lane;
                copy_chunk_if(wanted && at < RECORD, to + 16 * at, piece(step, 0) + at);
            }
        } else {
            EACH(i, 4) {
                const Chunk* from = piece(step, i) + line * LINE + (chunk ^ (4 * half + line));
                copy_chunk_if(wanted, to + 16 * swizzled(line / 2 * 8 + 2 * i + line % 2, chunk), from);
            }
        }
    }
};
#endif
