// A stable sort of one list of numbers up to `io.greatest`, in two launches. No block waits for another.
//
// A key's highest eight bits name its bucket. First, each of at most PARTS parts of the list is ordered by bucket
// within itself. Then, with BUCKETS, a block collects one bucket from all the parts, orders it by the other bits, and
// makes its stores. Those bits fit one byte, or two if the keys are WIDE.
#include "digits.cuh"
#include "phases.cuh"
#include "team.cuh"

constexpr u32 TILE = THREADS * OWN, WARPS = THREADS / 32;
static_assert(THREADS == 256 && PARTS <= THREADS, "a thread stands for a value of a byte, and for a part");

// A key and its position.
typedef uint2 Pair;

struct List {
    u32 length, share, parts, low_bits, buckets;
    // For each part, where each bucket starts within it.
    u32* starts;
    Pair *by_part, *by_bucket;

    DEVICE List(u32 length, u32 greatest, Carver scratch) : length(length) {
        share = greater(ceil_div(ceil_div(length, PARTS), THREADS) * THREADS, u32(LEAST_SHARE));
        parts = ceil_div(length, share);
        low_bits = 32 - __clz(greatest >> 8), buckets = (greatest >> low_bits) + 1;
        starts = scratch.take<u32>(lesser(ceil_div(length, LEAST_SHARE), u32(PARTS)) * 256);
        by_part = scratch.take<Pair>(length), by_bucket = scratch.take<Pair>(WIDE ? length : 0);
    }

    DEVICE u32 size_of(u32 part) const { return lesser(length - part * share, share); }
};

// Orders `count` pairs by the byte of their keys from bit `shift`, and gives the rank at which this thread's value
// starts. `read(at, pairs)` loads the pairs at some positions. `write(ranks, pairs, how_many)` takes the first few of
// its own.
template <class Read, class Write> DEVICE u32 order_by_byte(u32 count, u32 shift, Read read, Write write) {
    __shared__ alignas(16) u16 counts[WARPS][256];
    __shared__ u32 shifts[256];
    __shared__ Pair staged[TILE];
    const u32 lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    const auto digit = [&](Pair pair) { return pair.x >> shift & 255; };
    Pair own[OWN];
    u32 at[OWN], start = 0;
    if (count > TILE) {
        shifts[threadIdx.x] = 0;
        __syncthreads();
        ROLLED for (u32 first = threadIdx.x; first < count; first += TILE) {
            EACH(k, OWN) at[k] = lesser(first + k * THREADS, count - 1);
            read(at, own);
            EACH(k, OWN) if (first + k * THREADS < count) atomicAdd(shifts + digit(own[k]), 1u);
        }
        __syncthreads();
        start = team_scan<THREADS>(shifts[threadIdx.x], 0u, Add()).before;
    }
    ROLLED for (u32 first = 0, placed = 0; first < count; first += TILE) {
        const u32 size = lesser(count - first, TILE), rounds = ceil_div(size, THREADS);
        const auto index = [&](int k) { return (warp * rounds + k) * 32 + lane; };
        EACH(k, OWN) at[k] = first + lesser(index(k), size - 1);
        read(at, own);
        ((uint4*)counts[warp])[lane] = {};
        __syncwarp();
        // What lies past the end counts as the highest value, and so stays past the end.
        const auto value = [&](int k) { return index(k) < size ? digit(own[k]) : 255; };
        EACH(k, OWN) if (k < rounds) at[k] = rank_in_warp(counts[warp], value(k));
        __syncthreads();

        u32 of_warps[WARPS], total = 0;
        EACH(w, WARPS) of_warps[w] = total, total += counts[w][threadIdx.x];
        const u32 lower = team_scan<THREADS>(total, 0u, Add()).before;
        if (count <= TILE) start = lower;
        EACH(w, WARPS) counts[w][threadIdx.x] = lower + of_warps[w];
        shifts[threadIdx.x] = start + placed - lower, placed += total;
        __syncthreads();
        EACH(k, OWN) if (k < rounds) staged[counts[warp][value(k)] + at[k]] = own[k];
        __syncthreads();
        EACH(k, OWN) {
            const u32 slot = lesser(k * THREADS + threadIdx.x, size - 1);
            own[k] = staged[slot], at[k] = shifts[digit(own[k])] + slot;
        }
        write(at, own, (size + THREADS - 1 - threadIdx.x) / THREADS);
        __syncthreads();
    }
    return start;
}

#if BUCKETS
// The loads of all the stores are in flight at once, so their indices are checked afterwards.
DEVICE void emit(const Io& io, u32 first, const u32 (&ranks)[OWN], const Pair (&pairs)[OWN], u32 how_many) {
    if (io.wanted == 0) return;
    const auto rank = [&](int k) { return lesser<u32>(first + ranks[k], io.wanted - 1); };
    const auto is_wanted = [&](int k) { return k < how_many && first + ranks[k] < io.wanted; };
    Io::store_Results results[OWN];
    EACH(k, OWN) results[k] = io.store(rank(k), pairs[k].y);
    if (io.suspect) EACH(k, OWN) if (is_wanted(k)) io.checked_store(rank(k), pairs[k].y);
    EACH(k, OWN) if (is_wanted(k)) io.store_write(rank(k), results[k]);
}

DEVICE void work(const Io& io, const List& list, u32 bucket) {
    // For each part: the bucket's pairs in earlier parts, and what takes a position in the bucket to one in `by_part`.
    __shared__ u32 earlier[THREADS], offsets[THREADS];
    const u32 part = threadIdx.x;
    u32 from = 0, end = 0;
    if (part < list.parts) {
        const u32* starts = list.starts + part * 256 + bucket;
        from = starts[0], end = bucket < 255 ? starts[1] : list.size_of(part);
    }
    const Scanned<u64> scan = team_scan<THREADS>(u64(from) << 32 | end - from, 0ull, Add());
    const u32 first = scan.total >> 32, count = scan.total;
    earlier[part] = scan.before, offsets[part] = part * list.share + from - u32(scan.before);
    __syncthreads();

    const u32 passes = WIDE && list.low_bits > 8 ? 2 : 1;
    ROLLED for (u32 pass = 0; pass < passes; ++pass) {
        const auto read = [&](const u32(&at)[OWN], Pair(&pairs)[OWN]) {
            u32 parts[OWN] = {};
            if (pass > 0) {
                EACH(k, OWN) pairs[k] = list.by_bucket[first + at[k]];
                return;
            }
            UNROLL for (u32 step = THREADS / 2; step > 0; step /= 2) {
                if (step < PARTS) EACH(k, OWN) parts[k] += earlier[parts[k] + step] <= at[k] ? step : 0;
            }
            EACH(k, OWN) pairs[k] = list.by_part[offsets[parts[k]] + at[k]];
        };
        order_by_byte(count, 8 * pass, read, [&](const u32(&ranks)[OWN], const Pair(&pairs)[OWN], u32 how_many) {
            if (pass + 1 == passes) return emit(io, first, ranks, pairs, how_many);
            EACH(k, OWN) if (k < how_many) list.by_bucket[first + ranks[k]] = pairs[k];
        });
    }
}
#else
DEVICE void work(const Io& io, const List& list, u32 part) {
    const u32 first = part * list.share;
    const auto read = [&](const u32(&at)[OWN], Pair(&pairs)[OWN]) {
        Io::key_Loads loads[OWN];
        EACH(k, OWN) pairs[k].y = first + at[k], loads[k] = io.key_loads(pairs[k].y);
        // The index of a call that has failed may be zero where there is no row.
        EACH(k, OWN) {
            const u32 key = io.key_with(pairs[k].y, 0, io.key_weights(pairs[k].y), loads[k])[0];
            pairs[k].x = lesser<u32>(key, io.greatest);
        }
    };
    const auto write = [&](const u32(&ranks)[OWN], const Pair(&pairs)[OWN], u32 how_many) {
        EACH(k, OWN) if (k < how_many) list.by_part[first + ranks[k]] = pairs[k];
    };
    list.starts[part * 256 + threadIdx.x] = order_by_byte(list.size_of(part), list.low_bits, read, write);
}
#endif

extern "C" __global__ void __launch_bounds__(THREADS) sort_indices(PARAMETERS) {
    release_successor();
    Io io(ARGUMENTS);
    if (!io.wait()) return;
    const List list(io.length, io.greatest, {scratch});
    ROLLED for (u32 item = blockIdx.x; item < (BUCKETS ? list.buckets : list.parts); item += gridDim.x) {
        work(io, list, item);
    }
}
