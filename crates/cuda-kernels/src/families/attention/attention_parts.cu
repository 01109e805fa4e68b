// Attention with the accuracy and the range of f32 on tensor cores: see parts.cuh. It takes any operands.
//
// A warp keeps the scores and results of 16 queries in registers, and a thread has two neighbouring columns of every
// eight in two of the rows. Tiles with a number that is too large for parts are multiplied without tensor cores.
#include "attention.cuh"
#include "attention_fill.cuh"
#include "parts.cuh"
#include "tiles.cuh"

constexpr int LAYERS = (DEPTH + 7) / 8, VALUE_LAYERS = (VALUE_DEPTH + 7) / 8, KEY_LAYERS = TILE_KEYS / 8;
// Eight products of two such numbers, both lifted, are finite.
constexpr f32 GREATEST = 0x1p48f;

// The four more columns start each row in other banks.
struct alignas(16) Tiles {
    f32 q[TILE_QUERIES][8 * LAYERS + 4], k[TILE_KEYS][8 * LAYERS + 4], v[TILE_KEYS][8 * VALUE_LAYERS + 4];
};
static_assert(sizeof(Tiles) <= SHARED_BYTES && sizeof(Partial) * TILE_QUERIES <= SHARED_BYTES);
static_assert(THREADS == 2 * TILE_QUERIES && GROUPS == 1);

typedef f32 Scores[KEY_LAYERS][4];
typedef f32 Results[VALUE_LAYERS][4];

struct Warp {
    const Tiles& tiles;
    const int lane = threadIdx.x % 32, first_row = threadIdx.x / 32 * 16;
    const int upper_row = first_row + lane / 4, column = lane % 4 * 2;

    DEVICE void multiply_keys(Scores& scores) const {
        const u32 q = shared_address(&tiles.q[first_row + lane % 16][lane / 16 * 4]);
        const u32 k = shared_address(&tiles.k[lane % 8 + lane / 16 * 8][lane / 8 % 2 * 4]);
        _Pragma("unroll 2") for (int layer = 0; layer < LAYERS; ++layer) {
            u32 words[4];
            load_matrices(words, q + 32 * layer);
            const Parts parts(words);
            EACH(j, KEY_LAYERS / 2) {
                load_matrices(words, k + 32 * layer + 16 * j * sizeof(tiles.k[0]));
                EACH(h, 2) parts.add(scores[2 * j + h], __uint_as_float(words[2 * h]), __uint_as_float(words[2 * h + 1]));
            }
        }
    }

    DEVICE void multiply_keys_plainly(Scores& scores) const {
        ROLLED for (int d = 0; d < DEPTH; ++d) {
            EACH(j, KEY_LAYERS) EACH(i, 4) {
                scores[j][i] = fmaf(tiles.q[upper_row + i / 2 * 8][d], tiles.k[8 * j + column + i % 2][d], scores[j][i]);
            }
        }
    }

    // The instruction takes a thread's two keys to lie four apart, so the values are read in that order too.
    DEVICE void multiply_values(const Scores& weights, Results& out) const {
        EACH(j, KEY_LAYERS) {
            Parts parts;
            EACH(i, 4) divide(weights[j][i % 2 * 2 + i / 2], parts.high[i], parts.low[i]);
            const auto* rows = &tiles.v[8 * j + column];
            EACH(c, VALUE_LAYERS) parts.add(out[c], rows[0][8 * c + lane / 4], rows[1][8 * c + lane / 4]);
        }
    }

    DEVICE void multiply_values_plainly(const Scores& weights, Results& out) const {
        ROLLED for (int key = 0; key < TILE_KEYS; ++key) {
            f32 own[2] = {};
            EACH(j, KEY_LAYERS) EACH(i, 4) if (key / 8 == j && key % 2 == i % 2) own[i / 2] = weights[j][i];
            EACH(r, 2) own[r] = __shfl_sync(ALL_LANES, own[r], key % 8 / 2, 4);
            EACH(c, VALUE_LAYERS) EACH(i, 4) out[c][i] = fmaf(own[i / 2], tiles.v[key][8 * c + column + i % 2], out[c][i]);
        }
    }
};

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS) CLUSTERED attention_parts(PARAMETERS) {
    extern __shared__ __align__(16) char memory[];
    Tiles& tiles = *reinterpret_cast<Tiles*>(memory);
    const Warp warp{tiles};
    release_successor();
    Io io(ARGUMENTS);
    if (!io.wait()) return;

    ROLLED for (i32 number = blockIdx.x; number < io.items; number += gridDim.x) {
        const Item item(io, number);
        const i32 batch = item.batch, head = item.head, queries = io.queries - item.first_query;
        bool too_large = false;
        const auto noted = [&](f32 number) { return too_large |= fabsf(number) > GREATEST, number; };
        fill<8 * LAYERS, DEPTH, Q_TRANSPOSED>(tiles.q, queries, [&](i32 row, i32 column) {
            return noted(io.q(batch, head, item.first_query + row, column));
        });
        const bool large_queries = too_large;
        f32 top[2] = {MINUS_INFINITY, MINUS_INFINITY}, sum[2] = {};
        Results out = {};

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
            if (warp.first_row < queries) {
                Scores scores = {};
                if (plainly) warp.multiply_keys_plainly(scores);
                else warp.multiply_keys(scores);
                f32 best[2] = {top[0], top[1]};
                EACH(j, KEY_LAYERS) EACH(i, 4) {
                    const i32 query = item.first_query + lesser(warp.upper_row + i / 2 * 8, queries - 1);
                    const i32 key = 8 * j + warp.column + i % 2;
                    const f32 score = io.score(batch, head, query, first_key + lesser(key, keys - 1), scores[j][i]);
                    scores[j][i] = key < keys ? score : MINUS_INFINITY;
                    best[i / 2] = fmaxf(best[i / 2], scores[j][i]);
                }
                EACH(r, 2) {
                    EACH(step, 2) best[r] = fmaxf(best[r], __shfl_xor_sync(ALL_LANES, best[r], 1 << step));
                    const f32 fading = expf(top[r] - baseline(best[r]));
                    top[r] = best[r], sum[r] *= fading;
                    EACH(c, VALUE_LAYERS) EACH(i, 2) out[c][2 * r + i] *= fading;
                }
                EACH(j, KEY_LAYERS) EACH(i, 4) sum[i / 2] += scores[j][i] = expf(scores[j][i] - baseline(top[i / 2]));
                if (plainly) warp.multiply_values_plainly(scores, out);
                else warp.multiply_values(scores, out);
            }
            __syncthreads();
        }

        __syncthreads();  // Without keys, nothing else separates the writes of q from those below.
        Partial* partials = reinterpret_cast<Partial*>(memory);
        EACH(r, 2) {
            Partial& partial = partials[warp.upper_row + 8 * r];
            EACH(step, 2) sum[r] += __shfl_xor_sync(ALL_LANES, sum[r], 1 << step);
            if (warp.column == 0) partial.top = top[r], partial.sum = sum[r];
            EACH(c, VALUE_LAYERS) save<2>(partial.values + 8 * c + warp.column, {{out[c][2 * r], out[c][2 * r + 1]}});
        }
        finish(io, item, number, partials, SCRATCH_SPACE, [](f32 x) { return expf(x); });
    }
}
