// Products of a few rows with constant weights, which take as long as those weights take to arrive.
//
// A tile is 16 columns by ROWS rows; more rows take further passes. Blocks loop over the tiles of all members, which
// are products of the same A. EACH_MEMBER lists MEMBER(number, first tile, columns, gated).
//
// WORKERS warps share a tile's steps, and take BUNCH of them at a turn. Each has a ring of SLOTS turns to itself, which
// it fills before it waits for the previous kernel, and then keeps full across tiles. One more warp adds their sums in
// a fixed order and stores them, for BATCH tiles at a time.
//
// Loads that queue up delay those of the kernel that runs, so PACED warps fill one slot at a time until their turn
// comes.
//
// A step spans STEP_LINES lines of each row of A. Those pass through the rings too, unless all are KEPT. With NORMED,
// the block computes them: see normed.cuh.
#include "shared.cuh"
#include "stream_source.cuh"
#include "stream_sums.cuh"
#if NORMED
#include "normed.cuh"
#endif

constexpr int TURNS = ceil_div(STEPS, WORKERS * BUNCH), RUN = RUN_COLUMNS;
static_assert(THREADS == 32 * WORKERS + 32 && BATCH * ROWS <= 16 && SLOTS >= 2);
// The barriers of `parts`. That of normed.cuh lies between them.
constexpr int WRITTEN = 1, READ = 3;

struct Shared {
    Chunk slots[WORKERS][SLOTS][BUNCH][RECORD + (KEPT ? 0 : STEP_LINES * ROWS * LINE)];
    Parts parts[WORKERS][BATCH];
#if KEPT
    Chunk a[STEPS * STEP_LINES][ROWS * LINE];
#endif
};

// Whether the previous kernel has ended.
__shared__ volatile bool is_due;

struct Worker {
    Shared& s;
    const Io& io;
    const u32 warp, lane = threadIdx.x % 32;
    // The next turn to load.
    Source source;
    u32 next_tile, next_turn, filled;
    bool has_written = false;

    DEVICE u32 step_of(u32 turn, int i) const { return (turn * BUNCH + i) * WORKERS + warp; }
    static DEVICE bool exists(u32 step) { return STEPS % (WORKERS * BUNCH) == 0 || step < STEPS; }

    DEVICE void load_weights(u32 slot) {
        EACH(i, BUNCH) {
            const u32 step = step_of(next_turn, i);
            source.copy(shared_address(s.slots[warp][slot][i]), step, next_tile < TILES && exists(step));
        }
        if (++next_turn == TURNS) next_turn = 0, source.move_to(io, next_tile += gridDim.x);
    }

#if !NORMED
    // Copies the lane's chunk of a row's line, as line `own` of a tile. Nothing uses the sums of a row that does not
    // exist.
    DEVICE void load_line(const Chunk* tile, u32 line, int first_row, u32 own, bool wanted) const {
        constexpr bool WHOLE = DEPTH_BYTES == STEPS * STEP_LINES * LINE_BYTES;
        const u32 chunk = line * LINE + lane % LINE, row = first_row + own;
        const int bytes = WHOLE ? 16 : min(max(DEPTH_BYTES - 16 * int(chunk), 0), 16);
        const Chunk* from = (const Chunk*)(io.image + io.image_offset) + (row * PITCH + (bytes > 0 ? chunk : 0));
        copy_chunk_if(wanted && row < io.rows, shared_address(tile + swizzled(own, lane % LINE)), from, bytes);
    }

    // Those of the warp's own steps.
    DEVICE void keep_rows(int first_row) const {
#if KEPT
#pragma unroll 4
        for (u32 first = 0; first < ceil_div(STEPS, WORKERS) * STEP_LINES * ROWS; first += 4) {
            const u32 at = first + lane / LINE, step = at / ROWS / STEP_LINES * WORKERS + warp;
            const u32 line = min(step, STEPS - 1) * STEP_LINES + at / ROWS % STEP_LINES;
            load_line(s.a[line], line, first_row, at % ROWS, step < STEPS);
        }
        commit_copies();
        if (PACED) wait_for_copies<0>();
#endif
    }
#endif

    // Ends the slot's group of copies.
    DEVICE void load_rows(u32 slot, u32 tile, u32 turn, int first_row) const {
#if !KEPT
        EACH(i, BUNCH) EACH(line, STEP_LINES) EACH(quad, ceil_div(ROWS, 4)) {
            const u32 step = step_of(turn, i), own = 4 * quad + lane / LINE;
            const Chunk* to = s.slots[warp][slot][i] + RECORD + line * ROWS * LINE;
            load_line(to, step * STEP_LINES + line, first_row, own, tile < TILES && exists(step) && own < ROWS);
        }
#endif
        commit_copies();
    }

    DEVICE void restart() { filled = next_turn = 0, source.move_to(io, next_tile = blockIdx.x); }

    DEVICE void fill(bool paced) {
        ROLLED for (; filled < SLOTS; ++filled) {
            if (paced) wait_for_copies<0>();
            if (paced && __any_sync(ALL_LANES, is_due)) return;
            load_weights(filled), commit_copies();
        }
    }

    // Adds the turn in a slot, and gives the slot to a later one.
    DEVICE void take(Sums& sums, u32 slot, u32 turn, int first_row) {
        wait_for_copies<SLOTS - 1>();
        __syncwarp();
        EACH(i, BUNCH) {
            const Chunk* record = s.slots[warp][slot][i];
#if KEPT
            if (exists(step_of(turn, i))) sums.add(record, s.a[step_of(turn, i) * STEP_LINES]);
#else
            if (exists(step_of(turn, i))) sums.add(record, record + RECORD);
#endif
        }
        __syncwarp();
        const u32 later_tile = next_tile, later_turn = next_turn;
        load_weights(slot);
        load_rows(slot, later_tile, later_turn, first_row);
    }

    DEVICE void pass(int first_row) {
        fill(false);
#pragma unroll(KEPT ? SLOTS : 1)
        for (u32 slot = 0; slot < (NORMED || (KEPT && PACED) ? 0 : SLOTS); ++slot) {
            load_rows(slot, blockIdx.x + slot / TURNS * gridDim.x, slot % TURNS, first_row);
        }
        ROLLED for (u32 tile = blockIdx.x, slot = 0, place = 0; tile < TILES; tile += gridDim.x) {
            Sums sums;
            ROLLED for (u32 turn = 0; turn < TURNS; ++turn, slot = slot == SLOTS - 1 ? 0 : slot + 1) {
                take(sums, slot, turn, first_row);
            }
            if (place == 0 && has_written) sync_at<THREADS>(READ);
            sums.write(s.parts[warp][place]);
            has_written = true;
            if (++place == BATCH || tile + gridDim.x >= TILES) place = 0, arrive_at<THREADS>(WRITTEN);
        }
    }
};

// A lane finishes a run of one row of one tile. What the stores load is fetched while the sums are made.
DEVICE void finish(const Shared& s, const Io& io, int first_row) {
    const int lane = threadIdx.x % 32, place = lane / 2 / ROWS, own = lane / 2 % ROWS, run = lane % 2 * RUN;
    const int row = first_row + own;
    ROLLED for (int first = blockIdx.x; first < TILES; first += BATCH * gridDim.x) {
        __syncwarp();
        if (first_row > 0 || first > blockIdx.x) arrive_at<THREADS>(READ);
#define MEMBER(n, from, columns, gated)                                                          \
    const int column##n = (first + place * int(gridDim.x) - from) * RECORD_COLUMNS + run;        \
    const bool exists##n = place < BATCH && row < io.rows && u32(column##n) < columns;           \
    const Sum gain##n = gain_of((const Chunk*)io.weights##n, STEPS, columns);                    \
    Io::store##n##_Weights weights##n;                                                           \
    if (exists##n) weights##n = io.store##n##_weights(0, row, column##n >> gated);
        EACH_MEMBER
#undef MEMBER
        await_predecessor();
        if (PACED) is_due = true;
#define MEMBER(n, from, columns, gated) \
    Io::store##n##_Loads loads##n;      \
    if (exists##n) loads##n = io.store##n##_loads(0, row, column##n >> gated);
        EACH_MEMBER
#undef MEMBER
        __syncwarp();
        sync_at<THREADS>(WRITTEN);
        Pack<Sum, RUN> sums = {};
        EACH(warp, WORKERS) {
            const auto part = load<RUN>(&s.parts[warp][place % BATCH][own][run]);
            EACH(i, RUN) sums[i] += part[i];
        }
#define MEMBER(n, from, columns, gated)                                               \
    if (exists##n) {                                                                  \
        EACH(i, RUN) sums[i] *= gain##n;                                              \
        io.store##n##_with(0, row, column##n >> gated, sums, weights##n, loads##n);   \
    }
        EACH_MEMBER
#undef MEMBER
    }
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT) gemm_stream(PARAMETERS) {
    Shared& s = shared_memory<Shared>();
    release_successor();
    if (PACED) is_due = false, __syncthreads();
    Io io(ARGUMENTS);
    const u32 warp = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0);
    if (warp == WORKERS) {
        const int rows = !GUARDED || io.wait() ? io.rows : 0;
        ROLLED for (int row = 0; row < rows; row += ROWS) finish(s, io, row);
        return await_predecessor();
    }
    Worker worker{s, io, warp};
#if NORMED
    Normaliser normaliser(io);
#endif
    worker.restart(), worker.fill(PACED);
    const int rows = io.wait() ? io.rows : 0;
    ROLLED for (int row = 0; row < rows; row += ROWS) {
        if (row > 0) worker.restart();
#if NORMED
        normaliser.run(io, s.a, row);
#else
        worker.keep_rows(row);
#endif
        worker.pass(row);
    }
    // With no rows, the first copies must still land before the block gives up its memory.
    wait_for_copies<0>();
}
