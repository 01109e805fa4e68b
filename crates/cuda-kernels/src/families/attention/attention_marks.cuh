// What attention_survey.cu finds out about each tile of scores: a `Marks` for each, in rows of the tiles of keys.
#pragma once
#include "common.cuh"

enum Mark : u32 {
    PLAIN = 1,   // The mask changes no score.
    HIDDEN = 2,  // It lowers every score so far that none counts beside one that is open.
    OPEN = 4,    // Every query has an open key.
    CUT = 8,     // The first keys are plain and the others hidden, as where padding begins.
    KEY = 256,   // Counts those first keys.
};
typedef u16 Marks;

DEVICE u64 first_mark(const Io& io, i32 batch, i32 head, i32 query_tile) {
    const u32 matrix = (BY_BATCH ? batch : 0) * io.marked_heads + (BY_HEAD ? head : 0);
    return u64(matrix * io.marked_rows + (BY_QUERY ? query_tile : 0)) * ceil_div(io.keys, TILE_KEYS);
}
