// The running softmax of the tensor-core kernels. A thread has a quarter of two rows.
#pragma once
#include "attention_row.cuh"

constexpr int DEPTH_STEPS = (DEPTH + 15) / 16, KEY_STEPS = TILE_KEYS / 16;
constexpr f32 LOG2_E = 1.44269504089f;

// A row's `top` is a score that it has had, but need not be its largest: it moves only once a thread's weights in a
// tile add up to more than this, which is half of what fp16 holds.
constexpr f32 MOST_WEIGHT = 32768.f;

// In each array, element i is in column 8 * (i / 4) + 2 * (lane % 4) + i % 2 of row lane / 4 + 8 * (i / 2 % 2).
typedef f32 Scores[TILE_KEYS / 2];
typedef f32 Results[VALUE_DEPTH / 2];
typedef u32 Weights[KEY_STEPS][4];

DEVICE f32 exponential(f32 difference) { return fast_exp2(difference * LOG2_E); }

// What the scores of a thread's share of a tile load. Points past the end repeat the last, and are not used.
struct Masks {
#if MASKED
    static constexpr int CALLS = TILE_KEYS / 2 / LANES;
    i32 batch, head, upper_query, first_key, end_key;
    Io::score_Weights constants[FETCHES];
    Io::score_Loads loads[FETCHES];

    DEVICE i32 query(const Io& io, int call) const {
        return lesser<i32>(upper_query + call * LANES / 2 % 2 * 8, io.queries - 1);
    }
    DEVICE i32 key(int call) const {
        return lesser<i32>(first_key + call * LANES / 4 * 8 + call * LANES % 2, (end_key - 1) & -LANES);
    }

    DEVICE void fetch(const Io& io, int first) {
        EACH(i, lesser(FETCHES, CALLS - first)) {
            constants[i] = io.score_weights(batch, head, query(io, first + i), key(first + i));
            loads[i] = io.score_loads(batch, head, query(io, first + i), key(first + i));
        }
    }

    DEVICE void request(const Io& io, i32 of_batch, i32 of_head, i32 of_query, i32 tile_key, i32 end) {
        batch = of_batch, head = of_head, upper_query = of_query;
        first_key = tile_key + threadIdx.x % 4 * 2, end_key = end;
        if (end_key > 0) fetch(io, 0);
    }

    // Turns products into scores.
    DEVICE void apply(const Io& io, Scores& scores) {
        if (end_key <= 0) return;
        EACH(call, CALLS) {
            const int i = call % FETCHES;
            if (call > 0 && i == 0) fetch(io, call);
            f32* own = scores + call * LANES;
            const auto masked = io.score_with(batch, head, query(io, call), key(call), own, constants[i], loads[i]);
            EACH(l, LANES) own[l] = masked[l];
        }
#if SUSPECTS
        ROLLED for (int call = 0; io.suspect && call < CALLS; ++call) {
            io.checked_score(batch, head, query(io, call), key(call));
        }
        io.suspect = false;
#endif
    }
#else
    DEVICE void request(const Io&, i32, i32, i32, i32, i32) {}
    DEVICE void apply(const Io&, Scores&) {}
#endif
};

// Hides all but the tile's first `keys`.
DEVICE void cut_off(Scores& scores, i32 keys) {
    if (keys >= TILE_KEYS) return;
    const i32 own = keys - threadIdx.x % 4 * 2;
    EACH(i, TILE_KEYS / 2) if (i / 4 * 8 + i % 2 >= own) scores[i] = MINUS_INFINITY;
}

// The sum over the four threads of a row.
DEVICE f32 row_total(f32 share) {
    EACH(step, 2) share += __shfl_xor_sync(ALL_LANES, share, 1 << step);
    return share;
}

struct Softmax {
    f32 top[2] = {MINUS_INFINITY, MINUS_INFINITY}, sum[2] = {}, fading[2];
    bool moved;

    DEVICE void restart() {
        EACH(r, 2) top[r] = MINUS_INFINITY, sum[r] = 0.f;
    }

    // Makes `top` the largest score so far.
    DEVICE void raise(const Scores& scores, f32 scale) {
        f32 best[2];
        EACH(r, 2) {
            f32 even = scores[2 * r], odd = scores[2 * r + 1];
            UNROLL for (int j = 1; j < TILE_KEYS / 8; ++j) {
                even = fmaxf(even, scores[4 * j + 2 * r]), odd = fmaxf(odd, scores[4 * j + 2 * r + 1]);
            }
            best[r] = fmaxf(fmaxf(even, odd) * scale, top[r]);
        }
        EACH(step, 2) EACH(r, 2) best[r] = fmaxf(best[r], __shfl_xor_sync(ALL_LANES, best[r], 1 << step));
        EACH(r, 2) fading[r] = exponential(top[r] - baseline(best[r])), top[r] = best[r], sum[r] *= fading[r];
    }

    static DEVICE void exponentiate(const Scores& scores, f32 scale, const f32 (&shift)[2], Weights& weights,
                                    f32 (&added)[2]) {
        EACH(pair, TILE_KEYS / 4) {
            f32 both[2];
            EACH(j, 2) both[j] = fast_exp2(fmaf(scores[2 * pair + j], scale * LOG2_E, shift[pair % 2]));
            added[pair % 2] = pair < 2 ? both[0] + both[1] : added[pair % 2] + (both[0] + both[1]);
            weights[pair / 4][pair % 4] = pack2<Element>(both[0], both[1]);
        }
    }

    static DEVICE bool fit(const f32 (&added)[2]) { return __all_sync(ALL_LANES, added[0] + added[1] <= MOST_WEIGHT); }

    // Turns scores into weights. If `plain`, they are still products, and one instruction scales and shifts each.
    // Others are shifted first: a mask of -3.4e38 would overflow if it were scaled.
    //
    // Plain tiles after a row's `first` try the old `top`, which saves looking for the largest score. One of -inf gives
    // weights that are not finite, and so fails too.
    DEVICE void weigh(Scores& scores, Weights& weights, bool plain, bool first) {
        const f32 scale = plain ? SCALE : 1.f;
        f32 added[2];
        ROLLED for (moved = first || !plain;; moved = true) {
            f32 shift[2] = {top[0] * -LOG2_E, top[1] * -LOG2_E};
            if (moved) {
                raise(scores, scale);
                EACH(r, 2) shift[r] = plain ? baseline(top[r]) * -LOG2_E : 0.f;
                if (!plain) EACH(i, TILE_KEYS / 2) scores[i] -= baseline(top[i / 2 % 2]);
            }
            exponentiate(scores, scale, shift, weights, added);
            if (moved || fit(added)) break;
        }
        EACH(r, 2) sum[r] += added[r];
    }

    // Only that try. If it fails, the scores are still there for `weigh`.
    DEVICE bool attempt(const Scores& scores, Weights& weights) {
        f32 added[2];
        exponentiate(scores, SCALE, {top[0] * -LOG2_E, top[1] * -LOG2_E}, weights, added);
        const bool fits = fit(added);
        if (fits) EACH(r, 2) sum[r] += added[r];
        return fits;
    }

    // Brings the results of earlier keys to the `top` of the last `weigh`.
    DEVICE void fade(Results& out) const {
        if (moved) EACH(i, VALUE_DEPTH / 2) out[i] *= fading[i / 2 % 2];
    }
};
