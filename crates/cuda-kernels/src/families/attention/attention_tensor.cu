// Attention on tensor cores, for 16-bit operands whose rows are whole, aligned chunks of 16 bytes. Sums are f32.
//
// A warp keeps the scores and results of 16 queries in registers. A group of warps covers the block's queries, and
// takes every GROUPS-th tile of keys through its own two buffers.
#include "attention.cuh"
#include "attention_softmax.cuh"
#include "attention_tile.cuh"
#include "mma.cuh"

constexpr int GROUP_THREADS = 2 * TILE_QUERIES, ROUND_KEYS = GROUPS * TILE_KEYS;

typedef Tile<TILE_QUERIES, DEPTH, THREADS, true> Queries;
typedef Tile<TILE_KEYS, DEPTH, GROUP_THREADS, true> Keys;
typedef Tile<TILE_KEYS, VALUE_DEPTH, GROUP_THREADS, false> Values;
constexpr int STAGE_BYTES = Keys::BYTES + Values::BYTES;
static_assert(Queries::BYTES + 2 * GROUPS * STAGE_BYTES <= SHARED_BYTES && (!WGMMA || TILE_QUERIES % 64 == 0));
static_assert(GROUPS * TILE_QUERIES * sizeof(Partial) <= SHARED_BYTES);

#if WGMMA
// The queries stay in shared memory: ptxas 13.0 may overwrite a wgmma's operand registers that a loop needs again.
template <class Work> DEVICE void multiply_keys(Scores& scores, u32 q, u32 k, int warp, Work meanwhile) {
    q += Queries::offset(warp / 4 * 64, 0);
    wgmma_fence();
    EACH(d, DEPTH_STEPS) Io::wgmma_keys(scores, Queries::at(q, 0, 2 * d), Keys::at(k, 0, 2 * d), d > 0);
    wgmma_commit();
    meanwhile();
    wgmma_wait<0>();
    pin(scores);
}

DEVICE void multiply_values(Results& out, Weights& weights, u32 v) {
    pin(out), pin(weights);
    wgmma_fence();
    EACH(k, KEY_STEPS) Io::wgmma_values(out, weights[k], Values::at(v, 16 * k, 0), true);
    wgmma_commit();
    wgmma_wait<0>();
    pin(out);
}
#else
template <class Work> DEVICE void multiply_keys(Scores& scores, u32 q, u32 k, int warp, Work meanwhile) {
    meanwhile();
    const u32 lane = threadIdx.x % 32;
    q += Queries::offset(16 * warp + lane % 16, lane / 16), k += Keys::offset(lane % 8 + lane / 16 * 8, lane / 8 % 2);
    EACH(i, TILE_KEYS / 2) scores[i] = 0.f;
    EACH(d, DEPTH_STEPS) {
        u32 a[4], b[4];
        load_matrices(a, q + Queries::offset(0, 2 * d));
        EACH(n, KEY_STEPS) {
            load_matrices(b, k + Keys::offset(16 * n, 2 * d));
            EACH(half, 2) mma<Element>(scores + 8 * n + 4 * half, a, b[2 * half], b[2 * half + 1]);
        }
    }
}

DEVICE void multiply_values(Results& out, Weights& weights, u32 v) {
    v += Values::offset(threadIdx.x % 16, threadIdx.x % 32 / 16);
    EACH(k, KEY_STEPS) EACH(d, (VALUE_DEPTH + 15) / 16) {
        u32 b[4];
        load_matrices<true>(b, v + Values::offset(16 * k, 2 * d));
        mma<Element>(out + 8 * d, weights[k], b[0], b[1]);
        if (16 * d + 8 < VALUE_DEPTH) mma<Element>(out + 8 * d + 4, weights[k], b[2], b[3]);
    }
}
#endif

// Waits for all but the latest PENDING batches of copies, of the whole block or of a group. The barriers of the groups
// follow the block's, and then comes the one that staggers them.
template <int PENDING, int COUNT> DEVICE void await_tiles(int barrier) {
    wait_for_copies<PENDING>();
#if WGMMA
    fence_async_proxy();
#endif
    if constexpr (COUNT == 32) __syncwarp();
    else sync_at<COUNT>(barrier);
}

DEVICE void leave(const Softmax& softmax, const Results& out, int r, Partial& partial) {
    const f32 sum = row_total(softmax.sum[r]);
    if (threadIdx.x % 4 == 0) partial.top = softmax.top[r], partial.sum = sum;
    EACH(j, VALUE_DEPTH / 8) {
        save<2>(partial.values + 8 * j + threadIdx.x % 4 * 2, {{out[4 * j + 2 * r], out[4 * j + 2 * r + 1]}});
    }
}

// What a block asks the L2 cache for while the kernels before it run. All blocks together stay within a third of an
// H100's. It is an estimate.
constexpr int EARLY_BYTES = 128 << 10;

template <int WIDTH> DEVICE void ask_early(const Element* rows, i64 pitch, i32 first, i32 end) {
    constexpr int LINES = (2 * WIDTH + LINE_BYTES - 1) / LINE_BYTES;
    const i32 lines = lesser(end - first, EARLY_BYTES / (2 * (DEPTH + VALUE_DEPTH))) * LINES;
    ROLLED for (i32 i = threadIdx.x; i < lines; i += THREADS) {
        asm volatile(
            "prefetch.global.L2 [%0];" ::"l"(rows + (first + i / LINES) * pitch + i % LINES * (LINE_BYTES / 2)));
    }
}

DEVICE void attend(const Io& io, const Item& item, char* memory) {
    const int block_warp = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0);
    const int group = block_warp / (TILE_QUERIES / 16), warp = block_warp % (TILE_QUERIES / 16);
    const int row = 16 * warp + threadIdx.x % 32 / 4;
    const i32 batch = item.batch, head = item.head, end = item.end_key, start = item.first_key + group * TILE_KEYS;
    const u32 queries = shared_address(memory), buffers = queries + Queries::BYTES + group * 2 * STAGE_BYTES;
    const Element *q = io.q + io.q_start(batch, head, item.first_query)[0], *k = io.k + io.k_start(batch, head, 0)[0];
    const Element* v = io.v + io.v_start(batch, head, 0)[0] + item.first_column;
    const auto request = [&](i32 key, u32 to, bool apart) {
        if (key < end) Keys::copy(to, k + i64(key) * io.k_row, io.k_row, end - key);
        if (apart) commit_copies();
        if (key < end) Values::copy(to + Keys::BYTES, v + i64(key) * io.v_row, io.v_row, end - key);
        commit_copies();
    };

    if (CACHED && io.queries <= TILE_QUERIES) {
        ask_early<DEPTH>(k, io.k_row, item.first_key, end), ask_early<VALUE_DEPTH>(v, io.v_row, item.first_key, end);
    }
    await_predecessor();  // As late as can be: the addresses are ready when the operands are.
    Queries::copy(queries, q, io.q_row, io.queries - item.first_query);
    request(start, buffers, true);  // The first values may arrive while the first keys are scored.
    request(start + ROUND_KEYS, buffers + STAGE_BYTES, false);

    Softmax softmax;
    Results out = {};
    i32 key = start;
    // Two groups that start together keep in step, and use the tensor cores and the special function units one after
    // the other. So on a long way the second starts half a round late.
    const bool staggered = WGMMA && GROUPS == 2 && end - item.first_key > 4 * ROUND_KEYS;
    ROLLED for (u32 stage = 0; key < end; key += ROUND_KEYS, stage ^= STAGE_BYTES) {
        const bool first_round = key == start;
        Masks masks;  // Requested now, to arrive along with the keys.
        masks.request(io, batch, head, item.first_query + row, key, end);
        if (first_round) await_tiles<2, THREADS>(0);
        else await_tiles<0, GROUP_THREADS>(1 + group);
        if (first_round && staggered && group == 1) sync_at<THREADS>(1 + GROUPS);

        Scores scores;
        multiply_keys(scores, queries, buffers + stage, warp, [&] {
            const i32 next = key + ROUND_KEYS;
            if (!first_round && next < end) request(next, buffers + (stage ^ STAGE_BYTES), false);
        });
        masks.apply(io, scores);
        cut_off(scores, end - key);
        Weights weights;
        softmax.weigh(scores, weights, !MASKED, first_round);
        softmax.fade(out);
        if (first_round) await_tiles<1, GROUP_THREADS>(1 + group);
        if (first_round && staggered && group == 0) arrive_at<THREADS>(1 + GROUPS);
        multiply_values(out, weights, buffers + stage + Keys::BYTES);
    }
    if (key == start) await_tiles<0, THREADS>(0);  // A group without keys has still copied its share of the queries.

    __syncthreads();  // The partial results take the place of the tiles.
    EACH(r, 2) leave(softmax, out, r, reinterpret_cast<Partial*>(memory)[group * TILE_QUERIES + row + 8 * r]);
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS) CLUSTERED attention(PARAMETERS) {
    extern __shared__ __align__(1024) char memory[];
    release_successor();
    Io io(ARGUMENTS);
    if (GUARDED && !io.wait()) return;
    ROLLED for (i32 number = blockIdx.x; number < io.items; number += gridDim.x) {
        const Item item(io, number);
        attend(io, item, memory);
        const Partial* groups = reinterpret_cast<Partial*>(memory);
        finish(io, item, number, groups, SCRATCH_SPACE, [](f32 x) { return exponential(x); });
    }
    await_predecessor();
}
