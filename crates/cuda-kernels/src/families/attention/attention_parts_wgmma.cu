// Attention in parts on wgmma, on operands of any float type, strides and alignment.
//
// Operands pass through registers, and are divided on their way to shared memory. The values arrive while the keys are
// multiplied, and the next keys while the values are.
#include "attention_parts.cuh"
#include "hopper.cuh"

// What a sum over so many layers is to be multiplied by. It makes up for what rounding towards zero takes on average.
DEVICE f32 gain(int layers) { return fmaf(SHORTFALL, layers, 1.f) / (LIFT * LIFT); }

// The high and the low parts of LINES lines of CHUNKS, in swizzled panels.
template <int LINES, int CHUNKS> struct Tile {
    Chunk parts[2][ceil_div(CHUNKS, LINE)][LINES * LINE];

    DEVICE Descriptor at(int line, int layer, bool low) const {
        return descriptor(shared_address(parts)) + (low * ceil_div(CHUNKS, LINE) + layer / 4) * LINES * LINE +
               (line * LINE + layer % 4 * 2);
    }
};

// A thread's chunks of a tile. Neighbouring threads take neighbouring lines if ACROSS, and else neighbouring chunks.
template <int LINES, int CHUNKS, bool ACROSS> struct Feed {
    static constexpr int ALL = LINES * CHUNKS, OWN = ceil_div(ALL, THREADS);
    f32 numbers[OWN][4];

    template <class Visit> static DEVICE void each(Visit visit) {
        EACH(i, OWN) {
            const u32 at = i * THREADS + threadIdx.x;
            if (ALL % THREADS == 0 || at < ALL)
                visit(i, ACROSS ? at % LINES : at / CHUNKS, ACROSS ? at / LINES : at % CHUNKS);
        }
    }

    template <class Read> DEVICE void fetch(Read read) {
        each([&](int i, i32 line, i32 chunk) { EACH(e, 4) numbers[i][e] = read(line, chunk, e); });
    }

    // Gives whether any is too large.
    DEVICE bool keep(Tile<LINES, CHUNKS>& tile) const {
        bool too_large = false;
        each([&](int i, u32 line, u32 chunk) {
            u32 words[2][4];
            EACH(e, 4) divide(numbers[i][e], words[0][e], words[1][e]), too_large |= is_too_large(numbers[i][e]);
            EACH(part, 2) write_words<16>(&tile.parts[part][chunk / LINE][swizzled(line, chunk % LINE)], words[part]);
        });
        fence_async_proxy();
        return too_large;
    }
};

// A line of the values is a column of theirs.
struct Tiles {
    Tile<TILE_QUERIES, 2 * LAYERS> q;
    Tile<TILE_KEYS, 2 * LAYERS> k;
    Tile<8 * VALUE_LAYERS, 2 * KEY_LAYERS> v;
};
static_assert(sizeof(Tiles) <= SHARED_BYTES);

DEVICE void attend(const Io& io, const Item& item, Tiles& tiles, Rows& rows) {
    const i32 batch = item.batch, head = item.head, end = item.end_key;
    const int first_row = __shfl_sync(ALL_LANES, threadIdx.x / 128, 0) * 64;
    Feed<TILE_QUERIES, 2 * LAYERS, Q_TRANSPOSED> queries;
    Feed<TILE_KEYS, 2 * LAYERS, K_TRANSPOSED> keys;
    Feed<8 * VALUE_LAYERS, 2 * KEY_LAYERS, !V_TRANSPOSED> values;
    // Queries and keys past the last repeat it, as nothing comes of their scores.
    const auto fetch_keys = [&](i32 first) {
        keys.fetch([&](i32 line, i32 chunk, int e) -> f32 {
            if (DEPTH % 8 != 0 && 4 * chunk + e >= DEPTH) return 0.f;
            return io.k(batch, head, lesser(first + line, end - 1), 4 * chunk + e);
        });
    };
    const auto fetch_values = [&](i32 first) {
        values.fetch([&](i32 line, i32 chunk, int e) -> f32 {
            const i32 key = first + chunk / 2 * 8 + chunk % 2 + 2 * e;
            if (key >= end || (VALUE_DEPTH % 8 != 0 && line >= VALUE_DEPTH)) return 0.f;
            return io.v(batch, head, key, line);
        });
    };
    queries.fetch([&](i32 line, i32 chunk, int e) -> f32 {
        if (DEPTH % 8 != 0 && 4 * chunk + e >= DEPTH) return 0.f;
        return io.q(batch, head, lesser<i32>(item.first_query + line, io.queries - 1), 4 * chunk + e);
    });
    fetch_keys(item.first_key), fetch_values(item.first_key);
    const bool large_queries = queries.keep(tiles.q);
    bool large_keys = keys.keep(tiles.k);

    ROLLED for (i32 first_key = item.first_key; first_key < end; first_key += TILE_KEYS) {
        const i32 next = first_key + TILE_KEYS;
        bool plainly = __syncthreads_or(large_queries || large_keys);
        Scores scores;
        wgmma_fence();
        EACH(turn, 3) EACH(i, LAYERS) {
            Io::wgmma_keys(scores, tiles.q.at(first_row, i, turn == 0), tiles.k.at(0, i, turn == 1), turn + i > 0);
        }
        wgmma_commit();
        const bool large_values = values.keep(tiles.v);
        if (next < end) fetch_keys(next);
        wgmma_wait<0>();
        pin(scores);
        EACH(i, 4 * KEY_LAYERS) scores[i] *= gain(LAYERS);
        if (plainly) rows.multiply_keys_plainly(scores, first_key);
        rows.weigh(scores, first_key);

        plainly = __syncthreads_or(large_values);
        if (plainly) rows.multiply_values_plainly(scores, first_key);
        Parts weights[KEY_LAYERS];
        EACH(i, KEY_LAYERS) weights[i] = parts_of(scores, i), pin(weights[i].high), pin(weights[i].low);
        Results few;
        wgmma_fence();
        EACH(turn, 3) EACH(i, KEY_LAYERS) {
            Io::wgmma_values(few, turn == 0 ? weights[i].low : weights[i].high, tiles.v.at(0, i, turn == 1),
                             turn + i > 0);
        }
        wgmma_commit();
        if (next < end) large_keys = keys.keep(tiles.k), fetch_values(next);
        wgmma_wait<0>();
        pin(few);
        if (!plainly) EACH(i, 4 * VALUE_LAYERS) rows.out[i] = fmaf(few[i], gain(KEY_LAYERS), rows.out[i]);
    }
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS) CLUSTERED attention_parts(PARAMETERS) {
    extern __shared__ __align__(1024) char memory[];
    release_successor();
    Io io(ARGUMENTS);
    if (!io.wait()) return;
    ROLLED for (i32 number = blockIdx.x; number < io.items; number += gridDim.x) {
        const Item item(io, number);
        Rows rows{io, item};
        if (item.first_key < item.end_key) attend(io, item, *reinterpret_cast<Tiles*>(memory), rows);
        rows.leave(reinterpret_cast<Partial*>(memory), number, SCRATCH_SPACE);
    }
}
