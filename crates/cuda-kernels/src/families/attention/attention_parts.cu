// Attention in parts on mma.sync, on operands of any float type, strides and alignment. Each warp divides what it
// reads.
#include "attention_fill.cuh"
#include "attention_parts.cuh"
#include "tiles.cuh"

// The four more columns start each row in other banks.
struct alignas(16) Tiles {
    f32 q[TILE_QUERIES][8 * LAYERS + 4], k[TILE_KEYS][8 * LAYERS + 4], v[TILE_KEYS][8 * VALUE_LAYERS + 4];
};
static_assert(sizeof(Tiles) <= SHARED_BYTES);

DEVICE void multiply_keys(const Tiles& tiles, Scores& scores) {
    const u32 lane = threadIdx.x % 32, q = shared_address(&tiles.q[threadIdx.x / 32 * 16 + lane % 16][lane / 16 * 4]);
    const u32 k = shared_address(&tiles.k[lane % 8 + lane / 16 * 8][lane / 8 % 2 * 4]);
    _Pragma("unroll 2") for (int layer = 0; layer < LAYERS; ++layer) {
        u32 words[4];
        load_matrices(words, q + 32 * layer);
        const Parts parts(words);
        EACH(j, KEY_LAYERS / 2) {
            load_matrices(words, k + 32 * layer + 16 * j * sizeof(tiles.k[0]));
            EACH(h, 2)
                parts.add(scores + 8 * j + 4 * h, __uint_as_float(words[2 * h]), __uint_as_float(words[2 * h + 1]));
        }
    }
}

DEVICE void multiply_values(const Tiles& tiles, const Scores& weights, Results& out) {
    const u32 lane = threadIdx.x % 32;
    EACH(j, KEY_LAYERS) {
        const Parts parts = parts_of(weights, j);
        const auto* pair = &tiles.v[8 * j + lane % 4 * 2];
        EACH(c, VALUE_LAYERS) parts.add(out + 4 * c, pair[0][8 * c + lane / 4], pair[1][8 * c + lane / 4]);
    }
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS) CLUSTERED attention_parts(PARAMETERS) {
    extern __shared__ __align__(16) char memory[];
    Tiles& tiles = *reinterpret_cast<Tiles*>(memory);
    release_successor();
    Io io(ARGUMENTS);
    if (!io.wait()) return;

    ROLLED for (i32 number = blockIdx.x; number < io.items; number += gridDim.x) {
        const Item item(io, number);
        const i32 batch = item.batch, head = item.head, queries = io.queries - item.first_query;
        bool too_large = false;
        const auto noted = [&](f32 number) { return too_large |= is_too_large(number), number; };
        fill<8 * LAYERS, DEPTH, Q_TRANSPOSED>(tiles.q, queries, [&](i32 row, i32 column) {
            return noted(io.q(batch, head, item.first_query + row, column));
        });
        const bool large_queries = too_large;
        Rows rows{io, item};

        ROLLED for (i32 first_key = item.first_key; first_key < item.end_key; first_key += TILE_KEYS) {
            const i32 keys = item.end_key - first_key;
            too_large = large_queries;
            fill<8 * LAYERS, DEPTH, K_TRANSPOSED>(tiles.k, keys, [&](i32 row, i32 column) {
                return noted(io.k(batch, head, first_key + row, column));
            });
            fill<8 * VALUE_LAYERS, VALUE_DEPTH, V_TRANSPOSED>(tiles.v, keys, [&](i32 row, i32 column) {
                return noted(io.v(batch, head, first_key + row, column));
            });
            const bool plainly = __syncthreads_or(too_large);
            if (i32(threadIdx.x / 32 * 16) < queries) {
                Scores scores = {};
                if (plainly) rows.multiply_keys_plainly(scores, first_key);
                else multiply_keys(tiles, scores);
                rows.weigh(scores, first_key);
                if (plainly) rows.multiply_values_plainly(scores, first_key);
                else multiply_values(tiles, scores, rows.out);
            }
            __syncthreads();
        }
        rows.leave(reinterpret_cast<Partial*>(memory), number, SCRATCH_SPACE);
    }
}
