// Attention in f32 arithmetic, on operands of any float type, strides and alignment.
//
// Tiles of q, k and v are widened into shared memory. The block is teams of 16 threads. A team owns ROWS queries;
// its threads divide the keys to score them, and then the columns of the result.
#include "attention.cuh"
#include "attention_fill.cuh"

constexpr int TEAM = 16, TEAMS = THREADS / TEAM;
constexpr int ROWS = TILE_QUERIES / TEAMS, KEYS = TILE_KEYS / TEAM, COLUMNS = (VALUE_DEPTH + TEAM - 1) / TEAM;
constexpr int QUADS = (DEPTH + 3) / 4;
constexpr int PITCH = (QUADS | 1) * 4;  // An odd number of 16-byte pieces, so that rows start in different banks.

struct alignas(16) Tiles {
    f32 q[TILE_QUERIES][PITCH], weights[TILE_QUERIES][TILE_KEYS + 4];
#if CRAMPED
    union {
        f32 k[TILE_KEYS][PITCH], v[TILE_KEYS][COLUMNS * TEAM];
    };
#else
    f32 k[TILE_KEYS][PITCH], v[TILE_KEYS][COLUMNS * TEAM];
#endif
};
static_assert(sizeof(Tiles) <= SHARED_BYTES && sizeof(Partial) * TILE_QUERIES <= SHARED_BYTES && GROUPS == 1);

extern "C" __global__ void __launch_bounds__(THREADS) CLUSTERED attention_exact(PARAMETERS) {
    extern __shared__ __align__(16) char memory[];
    Tiles& tiles = *reinterpret_cast<Tiles*>(memory);
    const int member = threadIdx.x % TEAM, first_row = threadIdx.x / TEAM * ROWS;
    release_successor();
    Io io(ARGUMENTS);
    if (!io.wait()) return;

    ROLLED for (i32 number = blockIdx.x; number < io.items; number += gridDim.x) {
        const Item item(io, number);
        const i32 batch = item.batch, head = item.head, queries = io.queries - item.first_query;
        const bool warp_has_rows = i32(threadIdx.x / 32 * 2 * ROWS) < queries;
        fill<QUADS * 4, DEPTH, Q_TRANSPOSED>(tiles.q, queries, [&](i32 row, i32 column) -> f32 {
            return io.q(batch, head, item.first_query + row, column);
        });
        f32 top[ROWS], sum[ROWS] = {}, out[ROWS][COLUMNS] = {};
        EACH(r, ROWS) top[r] = MINUS_INFINITY;

        ROLLED for (i32 first_key = item.first_key; first_key < item.end_key; first_key += TILE_KEYS) {
            const i32 keys = item.end_key - first_key;
            fill<QUADS * 4, DEPTH, K_TRANSPOSED>(tiles.k, keys, [&](i32 row, i32 column) -> f32 {
                return io.k(batch, head, first_key + row, column);
            });
            const auto fill_values = [&] {
                fill<COLUMNS * TEAM, VALUE_DEPTH, V_TRANSPOSED>(tiles.v, keys, [&](i32 row, i32 column) -> f32 {
                    return io.v(batch, head, first_key + row, column);
                });
            };
            if constexpr (!CRAMPED) fill_values();
            __syncthreads();
            if (warp_has_rows) {
                f32 scores[ROWS][KEYS] = {};
                _Pragma("unroll 4") for (int d = 0; d < QUADS * 4; d += 4) {
                    Raw<f32, 4> q[ROWS], k[KEYS];
                    EACH(r, ROWS) q[r] = load<4>(&tiles.q[first_row + r][d]);
                    EACH(j, KEYS) k[j] = load<4>(&tiles.k[member + j * TEAM][d]);
                    EACH(i, 4) EACH(r, ROWS) EACH(j, KEYS) scores[r][j] = fmaf(q[r][i], k[j][i], scores[r][j]);
                }
                EACH(r, ROWS) EACH(j, KEYS) {
                    const i32 query = item.first_query + lesser(first_row + r, queries - 1), key = member + j * TEAM;
                    const f32 score = io.score(batch, head, query, first_key + lesser(key, keys - 1), scores[r][j]);
                    scores[r][j] = key < keys ? score : MINUS_INFINITY;
                }
                EACH(r, ROWS) {
                    f32 best = top[r];
                    EACH(j, KEYS) best = fmaxf(best, scores[r][j]);
                    EACH(step, 4) best = fmaxf(best, __shfl_xor_sync(ALL_LANES, best, 1 << step));
                    const f32 fading = expf(top[r] - baseline(best));
                    top[r] = best, sum[r] *= fading;
                    EACH(c, COLUMNS) out[r][c] *= fading;
                    EACH(j, KEYS) {
                        const f32 weight = expf(scores[r][j] - baseline(best));
                        sum[r] += weight, tiles.weights[first_row + r][member + j * TEAM] = weight;
                    }
                }
                __syncwarp();
            }
            if constexpr (CRAMPED) __syncthreads(), fill_values(), __syncthreads();
            if (warp_has_rows) {
                _Pragma("unroll 2") for (int key = 0; key < lesser(keys, TILE_KEYS); key += 4) {
                    Raw<f32, 4> weights[ROWS];
                    EACH(r, ROWS) weights[r] = load<4>(&tiles.weights[first_row + r][key]);
                    EACH(i, 4) EACH(c, COLUMNS) {
                        const f32 value = tiles.v[key + i][member + c * TEAM];
                        EACH(r, ROWS) out[r][c] = fmaf(weights[r][i], value, out[r][c]);
                    }
                }
            }
            __syncthreads();
        }

        __syncthreads();  // Without keys, nothing else separates the writes of q from those below.
        Partial* partials = reinterpret_cast<Partial*>(memory);
        EACH(r, ROWS) {
            Partial& partial = partials[first_row + r];
            EACH(step, 4) sum[r] += __shfl_xor_sync(ALL_LANES, sum[r], 1 << step);
            if (member == 0) partial.top = top[r], partial.sum = sum[r];
            EACH(c, COLUMNS) if (member + c * TEAM < VALUE_DEPTH) partial.values[member + c * TEAM] = out[r][c];
        }
        finish(io, item, number, partials, SCRATCH_SPACE, [](f32 x) { return expf(x); });
    }
}
