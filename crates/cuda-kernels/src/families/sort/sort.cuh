// Stable sorts of fewer than 2^31 keys, by blocks of 256 threads: by counting where they are few, else by radix.
//
// `Keys` has `rows`, `length` and `width`, the element type `T`, the constant `REVERSED`, and `at(row, i, column)`.
// Each row is sorted by itself, and `emit(row, rank, i, key)` gets each element with its first column.
#pragma once
#include "digits.cuh"
#include "order.cuh"
#include "phases.cuh"
#include "team.cuh"

// An element's rank is the number of elements that come before it. No block waits for another.
template <class Keys> struct CountingSort {
    typedef typename Keys::T T;
    // Up to SHORT, a thread ranks an element; beyond, a warp ranks OWN at once.
    static constexpr u32 SHORT = 32, OWN = 4, PER_TASK = THREADS / 32 * OWN;
    const Keys& keys;

    DEVICE bool suits() const {
        return keys.length <= COUNTED_LENGTH || u64(keys.rows * keys.length) * keys.length <= COUNTED_PAIRS;
    }

    DEVICE u32 tasks() const {
        return keys.length <= SHORT ? ceil_div(keys.rows * keys.length, THREADS)
                                    : keys.rows * ceil_div(keys.length, PER_TASK);
    }

    DEVICE T lead(u32 row, u32 i) const { return keys.width > 0 ? keys.at(row, i, 0) : T(0); }

    DEVICE bool precedes(u32 row, u32 j, Wrapping<T> other, u32 i, Wrapping<T> own) const {
        ROLLED for (u32 column = 1; column < keys.width && other == own && i != j; ++column) {
            other = ordered<Keys::REVERSED>(keys.at(row, j, column));
            own = ordered<Keys::REVERSED>(keys.at(row, i, column));
        }
        return other < own | (other == own & j < i);
    }

    template <u32 TEAM, u32 COUNT, class Emit> DEVICE void rank(u32 row, u32 first, Emit emit) const {
        const u32 member = threadIdx.x % TEAM;
        Wrapping<T> own[COUNT];
        u32 ranks[COUNT] = {}, mine = 0;
        EACH(k, COUNT) own[k] = ordered<Keys::REVERSED>(lead(row, lesser(first + k, keys.length - 1)));
        _Pragma("unroll 8") for (u32 j = member; j < keys.length; j += TEAM) {
            const Wrapping<T> other = ordered<Keys::REVERSED>(lead(row, j));
            EACH(k, COUNT) ranks[k] += precedes(row, j, other, lesser(first + k, keys.length - 1), own[k]);
        }
        EACH(k, COUNT) {
            const u32 total = team_reduce<TEAM>(ranks[k], Add());
            if (member == k) mine = total;
        }
        if (member < COUNT && first + member < keys.length) emit(row, mine, first + member, lead(row, first + member));
    }

    template <class Emit> DEVICE void run(u32 task, Emit emit) const {
        if (keys.length <= SHORT) {
            const u32 at = task * THREADS + threadIdx.x, row = at / greater(keys.length, 1u);
            if (row < keys.rows) rank<1, 1>(row, at - row * keys.length, emit);
        } else {
            const u32 per_row = greater(ceil_div(keys.length, PER_TASK), 1u);
            const u32 first = task % per_row * PER_TASK + threadIdx.x / 32 * OWN;
            if (first < keys.length) rank<32, OWN>(task / per_row, first, emit);
        }
    }
};

// From the lowest byte of the last column to the row's number, skipping bytes in which no two keys differ. Each pass
// reads and writes the keys once: a tile learns where its keys go from the counts that earlier tiles publish.
// Without PLACED, which takes one row and one column, `emit` gets no `i`, the first pass reads the keys themselves
// and the last emits them.
template <class Keys, bool PLACED> struct RadixSort {
    typedef typename Keys::T T;
    // A key's own bytes, or a row's number.
    typedef Wrapping<T> Bits;
    static constexpr u32 OWN = RADIX_KEYS, TILE = THREADS * OWN, WARPS = THREADS / 32, BYTES = sizeof(Bits);
    static_assert(THREADS == 256, "a thread stands for a value of a byte");
    static_assert(OWN >= 4, "`staged` also holds the counts of `gather`");

    struct Shared {
        alignas(16) u16 counts[WARPS][256];
        u32 shifts[256];
        Bits staged[TILE];
    };

    const Keys& keys;
    u32 total, tiles;
    Bits *from, *to;
    u32 *places_from, *places_to, *histograms;
    // For each tile and value: the pass in the top four bits, and below them twice the count, plus one once the count
    // includes all earlier tiles.
    Tally* published;
    // For each column, the bits in which its keys differ.
    u64* differing;
    bool moved = false;

    DEVICE RadixSort(const Keys& keys, Carver scratch) : keys(keys), total(keys.rows * keys.length) {
        tiles = ceil_div(total, TILE);
        from = scratch.take<Bits>(total), to = scratch.take<Bits>(total);
        places_from = scratch.take<u32>(PLACED ? total : 0), places_to = scratch.take<u32>(PLACED ? total : 0);
        histograms = scratch.take<u32>(BYTES * 256);
        published = scratch.take<Tally>(u64(tiles) * 256);
        differing = scratch.take<u64>(keys.width + 1ull);
    }

    static DEVICE T key_of(Bits bits) {
        T key;
        memcpy(&key, &bits, sizeof(T));
        return key;
    }
    static DEVICE Bits order_of(Bits bits, bool of_rows) {
        return of_rows ? bits : ordered<Keys::REVERSED>(key_of(bits));
    }
    DEVICE u32 place(u32 at) const { return PLACED && moved ? places_from[at] : at; }
    DEVICE u32 row_of(u32 place) const { return keys.rows == 1 ? 0 : place / greater(keys.length, 1u); }

    DEVICE Bits fetch(u32 place, u32 column, bool of_rows) const {
        const u32 row = row_of(place);
        if (of_rows) return row;
        const T key = keys.at(row, place - row * keys.length, column);
        Bits bits = 0;
        memcpy(&bits, &key, sizeof(T));
        return bits;
    }

    // Counts the values of each byte of a column, and with PLACED writes it in the present order.
    DEVICE void gather(Phases& phases, u32 task, u32 tasks, u32 column, bool of_rows, u32* counts) const {
        EACH(byte, BYTES) counts[byte * 256 + threadIdx.x] = 0;
        __syncthreads();
        const Bits any = order_of(fetch(0, column, of_rows), of_rows);
        Bits differs = 0;
        ROLLED for (u32 tile = task; tile < tiles; tile += tasks) {
            published[u64(tile) * 256 + threadIdx.x] = 0;
            Bits own[OWN];
            EACH(k, OWN)
                own[k] = fetch(place(lesser(tile * TILE + k * THREADS + threadIdx.x, total - 1)), column, of_rows);
            EACH(k, OWN) {
                const u32 at = tile * TILE + k * THREADS + threadIdx.x;
                if (at >= total) break;
                if (PLACED) from[at] = own[k];
                const Bits order = order_of(own[k], of_rows);
                differs |= order ^ any;
                EACH(byte, BYTES) atomicAdd(counts + byte * 256 + u32(order >> 8 * byte & 255), 1u);
            }
        }
        differs = team_reduce<THREADS>(differs, [](Bits a, Bits b) { return a | b; });
        phases.settle();
        if (threadIdx.x == 0) atomicOr(differing + column, u64(differs));
        EACH(byte, BYTES) {
            const u32 at = byte * 256 + threadIdx.x;
            if (counts[at] > 0) atomicAdd(histograms + at, counts[at]);
        }
    }

    static DEVICE Tally tag(u32 byte) { return Tally(byte + 1) << (8 * sizeof(Tally) - 4); }

    // How many keys of this thread's value the earlier tiles have. Publishes that plus the tile's own `count`.
    DEVICE u32 count_before(u32 tile, u32 byte, u32 count) const {
        constexpr int AT_ONCE = 48 / sizeof(Tally);
        const Tally pass = tag(byte);
        volatile Tally* own = published + u64(tile) * 256 + threadIdx.x;
        u32 before = 0;
        bool complete = tile == 0;
        ROLLED for (u32 left = tile; !complete; left -= AT_ONCE) {
            const auto earlier = [&](u32 i) {
                return published + u64(left > i ? left - 1 - i : 0) * 256 + threadIdx.x;
            };
            Tally seen[AT_ONCE];
            EACH(i, AT_ONCE) seen[i] = *(volatile Tally*)earlier(i);
            EACH(i, AT_ONCE) {
                if (complete) break;
                if (seen[i] < pass) seen[i] = await_word(earlier(i), [=](Tally word) { return word >= pass; });
                before += u32(seen[i] - pass) / 2, complete = (seen[i] & 1) || left == i + 1;
            }
        }
        *own = pass | (before + count) * 2 + 1;
        return before;
    }

    // WHOLE says that the tile is full, and `last` that its keys go to `emit`.
    template <bool WHOLE, class Emit>
    DEVICE void distribute(u32 tile, u32 byte, bool of_rows, Shared& shared, bool last, Emit emit) const {
        const u32 lane = threadIdx.x % 32, warp = threadIdx.x / 32, start = tile * TILE;
        const u32 size = WHOLE ? TILE : lesser(total - start, TILE);
        const auto index = [&](int k) { return (warp * OWN + k) * 32 + lane; };
        const auto holds = [&](u32 at) { return WHOLE || at < size; };
        const auto digit = [&](Bits bits) { return u32(order_of(bits, of_rows) >> 8 * byte) & 255; };
        Bits* const staged = shared.staged;
        u16* const counts = shared.counts[warp];
        Bits own[OWN];
        u32 ranks[OWN];
        if (PLACED || moved) {
            EACH(k, OWN) own[k] = holds(index(k)) ? from[start + index(k)] : 0;
        } else {
            EACH(k, OWN) own[k] = holds(index(k)) ? fetch(start + index(k), 0, false) : 0;
        }
        const u32 everywhere = histograms[byte * 256 + threadIdx.x];
        ((uint4*)counts)[lane] = {};
        __syncwarp();
        // What lies past the end counts as the highest value, and so stays past the end.
        EACH(k, OWN) {
            const u32 value = holds(index(k)) ? digit(own[k]) : 255;
            ranks[k] = value << 16 | rank_in_warp(counts, value);
        }
        __syncthreads();

        u32 of_warps[WARPS], count = 0;
        EACH(w, WARPS) of_warps[w] = count, count += shared.counts[w][threadIdx.x];
        ((volatile Tally*)published)[u64(tile) * 256 + threadIdx.x] = tag(byte) | count * 2;
        const u64 lower = team_scan<THREADS>(u64(everywhere) << 32 | count, 0ull, Add()).before;
        EACH(w, WARPS) shared.counts[w][threadIdx.x] = u32(lower) + of_warps[w];
        __syncthreads();
        EACH(k, OWN) {
            ranks[k] = counts[ranks[k] >> 16] + (ranks[k] & 0xffff);
            staged[ranks[k]] = own[k];
        }
        u32 places[OWN], targets[OWN];
        if (PLACED) EACH(k, OWN) places[k] = holds(index(k)) ? place(start + index(k)) : 0;
        shared.shifts[threadIdx.x] = u32(lower >> 32) + count_before(tile, byte, count) - u32(lower);
        __syncthreads();
        EACH(k, OWN) {
            const u32 at = k * THREADS + threadIdx.x;
            own[k] = staged[at], targets[k] = shared.shifts[digit(own[k])] + at;
        }
        if (last) {
            EACH(k, OWN) if (holds(k * THREADS + threadIdx.x)) emit(0, targets[k], 0, key_of(own[k]));
        } else {
            EACH(k, OWN) if (holds(k * THREADS + threadIdx.x)) to[targets[k]] = own[k];
        }
        if (!PLACED) return;
        __syncthreads();
        EACH(k, OWN) ((u32*)staged)[ranks[k]] = places[k];
        __syncthreads();
        EACH(k, OWN)
            if (k * THREADS + threadIdx.x < size) places_to[targets[k]] = ((u32*)staged)[k * THREADS + threadIdx.x];
    }

    // Emits the first `wanted` ranks of each row.
    template <class Emit> DEVICE void run(Phases& phases, u32 wanted, Emit emit) {
        __shared__ Shared shared;
        const u32 gatherers = lesser(tiles, phases.blocks);
        phases.settle();
        ROLLED for (u32 round = 0; round < keys.width + (keys.rows > 1); ++round) {
            const bool of_rows = PLACED && round == keys.width;
            const u32 column = of_rows ? keys.width : keys.width - 1 - round;
            phases.run(1, [&](u32) {
                EACH(byte, BYTES) histograms[byte * 256 + threadIdx.x] = 0;
                differing[column] = 0;
            });
            phases.start(gatherers, [&](u32 task) {
                if (round > 0) phases.settle();
                gather(phases, task, gatherers, column, of_rows, (u32*)shared.staged);
            });
            phases.settle();
            const u64 differs = differing[column];
            ROLLED for (u32 byte = 0; byte < BYTES; ++byte) {
                if ((differs >> 8 * byte & 255) == 0) continue;
                const bool last = !PLACED && differs >> 8 * byte < 256;
                phases.run(tiles, [&](u32 tile) {
                    // Only large sorts repay the second copy of the code.
                    if (OWN > 16 && tile + 1 < tiles) distribute<true>(tile, byte, of_rows, shared, last, emit);
                    else distribute<false>(tile, byte, of_rows, shared, last, emit);
                });
                if (last) return;
                Bits* const keys_before = from;
                u32* const places_before = places_from;
                from = to, to = keys_before, places_from = places_to, places_to = places_before, moved = true;
            }
        }
        const u32 emitted = keys.rows * wanted, emitters = lesser(ceil_div(emitted, 4 * THREADS), phases.blocks);
        phases.run(emitters, [&](u32 task) {
            ROLLED for (u32 first = task * 4 * THREADS + threadIdx.x; first < emitted;
                        first += emitters * 4 * THREADS) {
                u32 rows[4], ranks[4], positions[4];
                T leads[4];
                EACH(k, 4) {
                    const u32 at = lesser(first + k * THREADS, emitted - 1);
                    rows[k] = keys.rows == 1 ? 0 : at / wanted, ranks[k] = at - rows[k] * wanted;
                    positions[k] = place(rows[k] * keys.length + ranks[k]) - rows[k] * keys.length;
                    leads[k] = keys.width == 0  ? T(0)
                               : PLACED && keys.rows == 1 ? key_of(from[at])
                                                : keys.at(rows[k], positions[k], 0);
                }
                EACH(k, 4)
                    if (first + k * THREADS < emitted) emit(rows[k], ranks[k], positions[k], leads[k]);
            }
        });
    }
};

// Either sort, as phases of a larger kernel. RADIX is false where the bounds rule that one out.
template <class Keys, class Emit> DEVICE void sort_in(Phases& phases, const Keys& keys, Carver scratch, Emit emit) {
    const CountingSort<Keys> counting = {keys};
    if (!RADIX || counting.suits()) return phases.run(counting.tasks(), [&](u32 task) { counting.run(task, emit); });
    if constexpr (RADIX) RadixSort<Keys, true>(keys, scratch).run(phases, keys.length, emit);
}
