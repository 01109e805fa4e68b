// What the two kernels share that have the accuracy and the range of f32 on tensor cores: see parts.cuh.
//
// A warp keeps the scores and results of 16 queries in registers. Of every eight columns, a thread has two neighbours
// in an upper row and the same in the row 8 below.
#pragma once
#include "attention.cuh"
#include "parts.cuh"

constexpr int LAYERS = (DEPTH + 7) / 8, VALUE_LAYERS = (VALUE_DEPTH + 7) / 8, KEY_LAYERS = TILE_KEYS / 8;
static_assert(THREADS == 2 * TILE_QUERIES && GROUPS == 1 && sizeof(Partial) * TILE_QUERIES <= SHARED_BYTES);

typedef f32 Scores[4 * KEY_LAYERS];
typedef f32 Results[4 * VALUE_LAYERS];

// A tile with such a number is multiplied without tensor cores. The lifted products of smaller ones have finite sums.
DEVICE bool is_too_large(f32 number) { return fabsf(number) > 0x1p46f; }

// The weights of eight keys as a matrix A. The instruction takes a thread's two keys to lie four apart, so B must have
// the even keys first.
DEVICE Parts parts_of(const Scores& weights, int layer) {
    Parts parts;
    EACH(i, 4) divide(weights[4 * layer + i % 2 * 2 + i / 2], parts.high[i], parts.low[i]);
    return parts;
}

// A thread's share of an item's running softmax.
struct Rows {
    const Io& io;
    const Item& item;
    const int upper_row = threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4, column = threadIdx.x % 4 * 2;
    f32 top[2] = {MINUS_INFINITY, MINUS_INFINITY}, sum[2] = {};
    Results out = {};

    DEVICE i32 query(int i) const { return lesser<i32>(item.first_query + upper_row + i % 4 / 2 * 8, io.queries - 1); }
    DEVICE int across(int i) const { return i / 4 * 8 + column + i % 2; }
    DEVICE i32 key(i32 first_key, int i) const { return lesser(first_key + across(i), item.end_key - 1); }

    // Turns a tile's products into weights, and brings the earlier results to their scale.
    DEVICE void weigh(Scores& scores, i32 first_key) {
        f32 best[2] = {top[0], top[1]};
        EACH(i, 4 * KEY_LAYERS) scores[i] = io.score(item.batch, item.head, query(i), key(first_key, i), scores[i]);
        if (first_key + TILE_KEYS > item.end_key) {
            EACH(i, 4 * KEY_LAYERS) if (first_key + across(i) >= item.end_key) scores[i] = MINUS_INFINITY;
        }
        EACH(i, 4 * KEY_LAYERS) best[i / 2 % 2] = fmaxf(best[i / 2 % 2], scores[i]);
        EACH(r, 2) {
            EACH(step, 2) best[r] = fmaxf(best[r], __shfl_xor_sync(ALL_LANES, best[r], 1 << step));
            const f32 fading = expf(top[r] - baseline(best[r]));
            top[r] = best[r], sum[r] *= fading;
            EACH(i, 4 * VALUE_LAYERS) if (i / 2 % 2 == r) out[i] *= fading;
        }
        EACH(i, 4 * KEY_LAYERS) sum[i / 2 % 2] += scores[i] = expf(scores[i] - baseline(top[i / 2 % 2]));
    }

    // Registers cannot be indexed, so these two compare each with the one in hand.
    DEVICE void multiply_keys_plainly(Scores& scores, i32 first_key) const {
        ROLLED for (int at = 0; at < 4 * KEY_LAYERS; ++at) {
            f32 own = 0.f;
            ROLLED for (int d = 0; d < DEPTH; ++d) {
                own = fmaf(io.q(item.batch, item.head, query(at), d),
                           io.k(item.batch, item.head, key(first_key, at), d), own);
            }
            EACH(i, 4 * KEY_LAYERS) scores[i] = i == at ? own : scores[i];
        }
    }

    DEVICE void multiply_values_plainly(const Scores& weights, i32 first_key) {
        ROLLED for (int at = 0; at < 4 * VALUE_LAYERS; ++at) {
            const int value_column = lesser(across(at), VALUE_DEPTH - 1);
            f32 own = 0.f;
            ROLLED for (int key = 0; key < lesser(item.end_key - first_key, TILE_KEYS); ++key) {
                f32 weight = 0.f;
                EACH(i, 4 * KEY_LAYERS) weight = i == key / 8 * 4 + (at & 2) + key % 2 ? weights[i] : weight;
                weight = __shfl_sync(ALL_LANES, weight, key % 8 / 2, 4);
                own = fmaf(weight, io.v(item.batch, item.head, first_key + key, value_column), own);
            }
            EACH(i, 4 * VALUE_LAYERS) out[i] += i == at ? own : 0.f;
        }
    }

    // All threads call it. The partial results take the place of the tiles.
    DEVICE void leave(Partial* partials, i32 number, Scratch scratch) {
        __syncthreads();
        EACH(r, 2) {
            Partial& partial = partials[upper_row + 8 * r];
            EACH(step, 2) sum[r] += __shfl_xor_sync(ALL_LANES, sum[r], 1 << step);
            if (column == 0) partial.top = top[r], partial.sum = sum[r];
            EACH(c, VALUE_LAYERS)
                save<2>(partial.values + 8 * c + column, {{out[4 * c + 2 * r], out[4 * c + 2 * r + 1]}});
        }
        finish(io, item, number, partials, scratch, [](f32 x) { return expf(x); });
    }
};
