// Reads a mask once for all the heads that share it, and marks the tiles that attention may skip or leave unmasked.
//
// `io.bias` is what the mask adds to a score. A block takes a tile, a warp a row, and a thread LANES keys.
#include "attention_marks.cuh"

constexpr int WARPS = THREADS / 32, ROWS = BY_QUERY ? (TILE_QUERIES + ALIKE - 2) / ALIKE + 1 : 1;
static_assert(32 * LANES >= TILE_KEYS);

extern "C" __global__ void __launch_bounds__(THREADS) attention_survey(PARAMETERS) {
    release_successor();
    Io io(ARGUMENTS);
    if (!io.wait()) return;
    __shared__ u32 ends[WARPS][2];
    const u32 across = ceil_div(io.keys, TILE_KEYS);
    ROLLED for (u64 tile = blockIdx.x; tile < io.marks; tile += gridDim.x) {
        const u32 row = tile / across, matrix = row / io.marked_rows;
        const i32 batch = matrix / io.marked_heads, head = matrix % io.marked_heads;
        const i32 first_query = row % io.marked_rows * TILE_QUERIES, first_key = (tile - u64(row) * across) * TILE_KEYS;
        const i32 last_query = lesser<i32>(BY_QUERY ? first_query + TILE_QUERIES : io.queries, io.queries) - 1;
        if (last_query < 0 || first_key >= io.visible_keys(batch, head, last_query)) continue;

        // Rows and keys past the end repeat the last.
        const i32 end = lesser<i32>(first_key + TILE_KEYS, io.keys);
        const i32 key = lesser<i32>(first_key + threadIdx.x % 32 * LANES, (end - 1) / LANES * LANES);
        Pack<f32, LANES> biases[ceil_div(ROWS, WARPS)];
        EACH(i, ceil_div(ROWS, WARPS)) {
            const i32 query = first_query + (i * WARPS + threadIdx.x / 32) * ALIKE;
            biases[i] = io.bias(batch, head, lesser(query, last_query), key);
        }
        // A bit for each of the thread's keys.
        const u32 existing = (1u << lesser<i32>(end - key, LANES)) - 1;
        u32 masked = 0, shown = 0;
        bool open = true;
        UNROLL for (const auto& bias : biases) {
            u32 seen = 0;
            EACH(l, LANES) {
                masked |= (bias[l] != 0.f) << l, shown |= !(bias[l] <= HIDDEN_BIAS) << l;
                seen |= (bias[l] >= OPEN_BIAS) << l;
            }
            open &= __any_sync(ALL_LANES, seen & existing);
        }
        masked &= existing, shown &= existing;
        u32 first_masked = __reduce_min_sync(ALL_LANES, u32(masked ? key - first_key + __ffs(masked) - 1 : TILE_KEYS));
        u32 end_shown = __reduce_max_sync(ALL_LANES, u32(shown ? key - first_key + 32 - __clz(shown) : 0));
        ends[threadIdx.x / 32][0] = first_masked, ends[threadIdx.x / 32][1] = end_shown;
        open = __syncthreads_and(open);
        if (threadIdx.x == 0) {
            EACH(w, WARPS) first_masked = lesser(first_masked, ends[w][0]), end_shown = greater(end_shown, ends[w][1]);
            const u32 mixed = end_shown == first_masked ? CUT : 0;
            const u32 kind = first_masked == TILE_KEYS ? PLAIN : end_shown == 0 ? HIDDEN : mixed;
            ((Marks*)scratch)[tile] = kind | OPEN * open | KEY * first_masked;
        }
        __syncthreads();
    }
}
