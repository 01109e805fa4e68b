// A stable sort of one list of numbers that fit PASSES bytes, in a launch for each PHASE. No block waits for another.
//
// The list is cut into at most PARTS parts. Phase 0 reads the keys, and counts each part's lowest bytes. Each of the
// next PASSES phases places the keys by one byte, and counts the next byte for the part that they land in. The last
// phase makes the stores.
#include "digits.cuh"
#include "phases.cuh"
#include "team.cuh"

constexpr u32 TILE = THREADS * OWN, WARPS = THREADS / 32;
static_assert(THREADS == 256, "a thread stands for a value of a byte");

struct List {
    u32 length, share, parts;
    u32* counts;
    // Keys with their positions. A phase reads the one that the phase before wrote.
    uint2* pairs[2];

    DEVICE List(u32 length, Carver scratch) : length(length) {
        share = greater(ceil_div(ceil_div(length, TILE), u32(PARTS)), 1u) * TILE, parts = ceil_div(length, share);
        counts = scratch.take<u32>(PASSES * lesser(ceil_div(length, TILE), u32(PARTS)) * 256);
        EACH(i, 2) pairs[i] = scratch.take<uint2>(length);
    }

    DEVICE u32& count(u32 byte, u32 part, u32 value) const { return counts[(byte * parts + part) * 256 + value]; }
    DEVICE u32 end_of(u32 part) const { return lesser<u64>(u64(part + 1) * share, length); }
};

#if PHASE == 0
DEVICE void work(const Io& io, const List& list, u32 part) {
    __shared__ u32 counts[256];
    counts[threadIdx.x] = 0;
    __syncthreads();
    ROLLED for (u32 first = part * list.share + threadIdx.x; first < list.end_of(part); first += TILE) {
        const auto at = [&](int k) { return lesser(first + k * THREADS, list.length - 1); };
        Io::key_Loads loads[OWN];
        EACH(k, OWN) loads[k] = io.key_loads(at(k));
        EACH(k, OWN) {
            const u32 key = io.key_with(at(k), 0, io.key_weights(at(k)), loads[k])[0];
            if (first + k * THREADS >= list.length) break;
            list.pairs[0][at(k)] = {key, at(k)}, atomicAdd(counts + key % 256, 1u);
        }
    }
    __syncthreads();
    EACH(byte, PASSES) list.count(byte, part, threadIdx.x) = byte == 0 ? counts[threadIdx.x] : 0;
}
#elif PHASE <= PASSES
DEVICE void work(const Io&, const List& list, u32 part) {
    constexpr u32 BYTE = PHASE - 1, AT_ONCE = 44;
    __shared__ alignas(16) u16 counts[WARPS][256];
    __shared__ u32 starts[WARPS][256];
    const u32 lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    const auto index = [&](u32 first, int k) { return first + (warp * OWN + k) * 32 + lane; };
    uint2 own[OWN];
    const auto fetch = [&](u32 first) {
        EACH(k, OWN) own[k] = list.pairs[BYTE % 2][lesser(index(first, k), list.length - 1)];
    };
    fetch(part * list.share);

    u32 before = 0, total = 0;
    ROLLED for (u32 first = 0; first < list.parts; first += AT_ONCE) {
        u32 seen[AT_ONCE];
        EACH(i, AT_ONCE) seen[i] = first + i < list.parts ? list.count(BYTE, first + i, threadIdx.x) : 0;
        EACH(i, AT_ONCE) total += seen[i], before += first + i < part ? seen[i] : 0;
    }
    u32 next = team_scan<THREADS>(total, 0u, Add()).before + before;

    ROLLED for (u32 first = part * list.share; first < list.end_of(part); first += TILE) {
        if (first > part * list.share) fetch(first);
        ((uint4*)counts[warp])[lane] = {};
        __syncwarp();
        // What lies past the end repeats the last key, and so is ranked after it.
        u32 ranks[OWN];
        EACH(k, OWN) ranks[k] = rank_in_warp(counts[warp], own[k].x >> 8 * BYTE & 255);
        __syncthreads();
        EACH(w, WARPS) starts[w][threadIdx.x] = next, next += counts[w][threadIdx.x];
        __syncthreads();
        EACH(k, OWN) {
            if (index(first, k) >= list.length) break;
            const u32 target = starts[warp][own[k].x >> 8 * BYTE & 255] + ranks[k];
            list.pairs[PHASE % 2][target] = own[k];
            if constexpr (PHASE < PASSES) {
                atomicAdd(&list.count(PHASE, target / list.share, own[k].x >> 8 * PHASE & 255), 1u);
            }
        }
    }
}
#endif

extern "C" __global__ void __launch_bounds__(THREADS) sort_indices(PARAMETERS) {
    release_successor();
    Io io(ARGUMENTS);
    if (!io.wait()) return;
    const List list(io.length, {scratch});
#if PHASE <= PASSES
    ROLLED for (u32 part = blockIdx.x; part < list.parts; part += gridDim.x) work(io, list, part);
#else
    ROLLED for (u32 at = blockIdx.x * THREADS + threadIdx.x; at < io.wanted; at += gridDim.x * THREADS) {
        io.store(at, list.pairs[PASSES % 2][at].y);
    }
#endif
}
