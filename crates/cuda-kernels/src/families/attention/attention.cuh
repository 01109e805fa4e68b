// What the attention kernels share: the list of work, and the way from partial results to the node's stores.
//
// An item of work is TILE_QUERIES queries of one head, over one of `io.splits` ranges of its keys. A block divides that
// range among GROUPS groups of warps. Partial results are f32, and merge in the order of groups and then of splits.
// The splits of a tile meet in the shared memory of a cluster of blocks, or with SCRATCH in global memory.
//
// A head's values are SLICES ranges of VALUE_DEPTH columns. An item has one of them, and computes all its scores.
#pragma once
#include "attention_row.cuh"
#if CLUSTER_BLOCKS > 1
#include "hopper.cuh"
#define CLUSTERED __cluster_dims__(CLUSTER_BLOCKS, 1, 1)
#else
#define CLUSTERED
#endif

struct Item {
    i32 tile, batch, head, first_query, first_key, end_key, first_column;

    // Neighbouring items share their keys, so that those stay in the cache.
    DEVICE Item(const Io& io, i32 number) {
        tile = io.by_splits.div(number);
        const u32 slice = io.by_query_tiles.div(tile);
        const i32 matrix = slice / SLICES;
        first_column = slice % SLICES * VALUE_DEPTH;
        batch = io.by_heads.div(matrix), head = io.by_heads.mod(matrix);
        first_query = io.by_query_tiles.mod(tile) * TILE_QUERIES;
        first_key = io.by_splits.mod(number) * io.split_keys;
        const i32 last_query = lesser<i32>(first_query + TILE_QUERIES, io.queries) - 1;
        end_key = lesser<i32>(first_key + io.split_keys, io.visible_keys(batch, head, last_query));
    }
};

// One query's result over some keys: the values and the sum of their weights, both relative to the score `top`.
struct alignas(16) Partial {
    f32 values[(VALUE_DEPTH + 7) / 8 * 8];
    f32 top, sum;
    f32 padding[6];  // Moves the next row to other banks.
};

// Some columns of a `Partial`.
struct Piece {
    Pack<f32, PIECE> values = {};
    f32 top = MINUS_INFINITY, sum = 0.f;

    // Merges in the results `part(0)` to `part(count - 1)` for one query. All their loads are in flight at once.
    template <int COUNT, class Part, class Exponential>
    DEVICE void merge(Part part, int column, Exponential exponential, int count = COUNT) {
        Raw<f32, 2> totals[COUNT];
        Raw<f32, PIECE> more[COUNT];
        EACH(i, COUNT) {
            const Partial* own = part(lesser(i, count - 1));
            totals[i] = load<2>(&own->top), more[i] = load<PIECE>(own->values + column);
        }
        const f32 before = top;
        EACH(i, COUNT) top = fmaxf(top, totals[i][0]);
        const f32 fading = SCRATCH ? exponential(before - baseline(top)) : 0.f;
        sum *= fading;
        EACH(j, PIECE) values[j] *= fading;
        EACH(i, COUNT) {
            const f32 weight = COUNT == 1 && !SCRATCH ? 1.f : exponential(totals[i][0] - baseline(top));
            EACH(j, PIECE) values[j] = fmaf(i < count ? more[i][j] : 0.f, weight, values[j]);
            sum = fmaf(i < count ? totals[i][1] : 0.f, weight, sum);
        }
    }

    DEVICE void store(const Io& io, const Item& item, int row, int column) {
#if SINK
        const f32 sink = io.sink(item.batch, item.head, item.first_query + row, 0), base = baseline(fmaxf(top, sink));
        const f32 fading = expf(top - base);
        EACH(j, PIECE) values[j] *= fading;
        sum = fmaf(sum, fading, expf(sink - base));
#endif
        const bool zero = is_empty(io, sum);
        const f32 scale = FAST_MATHS ? fast_reciprocal(sum) : 1.f / sum;
        Pack<f32, PIECE> result;
        EACH(j, PIECE) result[j] = zero ? 0.f : values[j] * scale;
#if ZERO_NAN_ROWS
        if (sum != sum) result = unweighted<PIECE>(io, item.batch, item.head, item.first_column + column);
#endif
        io.store(item.batch, item.head, item.first_query + row, item.first_column + column, result);
    }
};

struct Scratch {
    Partial* partials;
    u32* arrivals;
};

// The ends of an exchange through the shared memory of a cluster, and the way to another block's.
#if CLUSTER_BLOCKS > 1
DEVICE void open_exchange() {
#if __CUDACC_VER_MAJOR__ >= 13  // A release that leaves out global memory is quicker.
    asm volatile("fence.release.sync_restrict::shared::cta.cluster;" ::: "memory");
#else
    asm volatile("fence.acq_rel.cluster;" ::: "memory");
#endif
    arrive_in_cluster(), wait_for_cluster();
}
DEVICE void close_exchange() { arrive_in_cluster(), wait_for_cluster(); }
DEVICE const Partial* in_split(int split, const Partial* own) {
    asm("mapa.u64 %0, %0, %1;" : "+l"(own) : "r"(split));
    return own;
}
#endif

// Visits share `share` of SHARES of the tile's pieces.
template <u32 SHARES, class Visit> DEVICE void each_piece(const Io& io, const Item& item, u32 share, Visit visit) {
    constexpr u32 PIECES = (VALUE_DEPTH + PIECE - 1) / PIECE;
    const u32 pieces = lesser<i32>(io.queries - item.first_query, TILE_QUERIES) * PIECES;
    const u32 each = ceil_div(pieces, SHARES), end = lesser((share + 1) * each, pieces);
    _Pragma("unroll 2") for (u32 i = share * each + threadIdx.x; i < end; i += THREADS) {
        visit(i / PIECES, i % PIECES * PIECE);
    }
}

// Ends an item. All threads call it, once they have written their share of `groups[GROUPS][TILE_QUERIES]`.
template <class Exponential>
DEVICE void finish(const Io& io, const Item& item, i32 number, const Partial* groups, Scratch scratch,
                   Exponential exponential) {
#if CLUSTER_BLOCKS > 1
    if (io.splits > 1) {
        open_exchange();
        each_piece<CLUSTER_BLOCKS>(io, item, number % CLUSTER_BLOCKS, [&](int row, int column) {
            const auto part = [&](int n) { return in_split(n / GROUPS, groups + row) + n % GROUPS * TILE_QUERIES; };
            Piece piece;
            piece.merge<CLUSTER_BLOCKS * GROUPS>(part, column, exponential);
            piece.store(io, item, row, column);
        });
        return close_exchange();
    }
#endif
    const bool whole = !SCRATCH || io.splits == 1;
    __syncthreads();
    each_piece<1>(io, item, 0, [&](int row, int column) {
        Piece piece;
        piece.merge<GROUPS>([&](int group) { return groups + group * TILE_QUERIES + row; }, column, exponential);
        if (whole) return piece.store(io, item, row, column);
        Partial& own = scratch.partials[number * TILE_QUERIES + row];
        save<PIECE>(own.values + column, piece.values);
        if (column == 0) own.top = piece.top, own.sum = piece.sum;
    });
    __syncthreads();
    if (whole) return;

    bool last = false;
    if (threadIdx.x == 0) {
        __threadfence();
        last = atomicInc(scratch.arrivals + item.tile, io.splits - 1) == io.splits - 1;  // Wraps back to zero.
        __threadfence();
    }
    if (!__syncthreads_or(last)) return;
    each_piece<1>(io, item, 0, [&](int row, int column) {
        const Partial* splits = scratch.partials + item.tile * io.splits * TILE_QUERIES + row;
        Piece piece;
        constexpr int TOGETHER = PIECE > 4 ? 4 : 16;
        ROLLED for (i32 first = 0; first < io.splits; first += TOGETHER) {
            const auto part = [&](int i) { return splits + (first + i) * TILE_QUERIES; };
            piece.merge<TOGETHER>(part, column, exponential, lesser<i32>(io.splits - first, TOGETHER));
        }
        piece.store(io, item, row, column);
    });
}
