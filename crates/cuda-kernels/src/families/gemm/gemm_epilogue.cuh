// Takes a warp's sums, a slab of 16 rows, from registers to the node's stores.
//
// The lines of B are permuted within each group of 32, so that a lane's sums in a group are two runs of 8 adjacent
// columns: line 8 * j + 2 * q + b holds column 8 * q + 2 * j + b. Runs are numbered 2 * group + (0 for row lane / 4,
// 1 for row lane / 4 + 8).
//
// What the stores load is fetched before the arithmetic, up to GROUPS_AHEAD groups of it. The rest is fetched into the
// registers that finished sums leave, GROUPS_FREED groups for each. With SAME_WEIGHTS, the weights among that are the
// same in every row.
//
// With GATED, a run is the sums of four of the node's columns and then their partners: see gate.rs.
#pragma once
#include "gemm_codes.cuh"

constexpr int GROUP = PERMUTED_COLUMNS, RUN = RUN_COLUMNS;
using Sum = SumOf<Element>;

// The position of element `i` of a run among the accumulators.
DEVICE constexpr int accumulator(int run, int i) { return run / 2 * 16 + i / 2 * 4 + run % 2 * 2 + i % 2; }

// When SPLIT_K blocks share a tile, the one of rank `run % SPLIT_K` finishes the run.
template <int GROUPS>
struct Slab {
    static_assert(GROUPS <= 8);
    int batch, rows[2], first_column, rank;
    f32 gain = 1.f;
    Io::store_Weights by_group;  // Lanes 4 * g to 4 * g + 3 hold those of group g.
    Io::store_Weights by_run[2 * GROUPS];
    Io::store_Loads loads[2 * GROUPS];

    DEVICE int row(int run) const { return run % 2 == 0 ? rows[0] : rows[1]; }
    DEVICE int column(int run) const { return first_column + run / 2 * GROUP + threadIdx.x % 4 * RUN; }
    static DEVICE int stored(int column) { return column >> GATED; }
    DEVICE bool finishes(const Io& io, int run) const {
#if CROPPED
        if (row(run) >= io.rows || !io.exists(batch, row(run), column(run))[0]) return false;
#endif
        return run % SPLIT_K == rank && row(run) < io.rows && (WHOLE_TILES || column(run) < io.columns);
    }

    // To other rows of the same columns.
    DEVICE void move_down(const Io& io, int position) {
        EACH(half, 2) {
            rows[half] = position + threadIdx.x % 32 / 4 + 8 * half;
#if SHIFTS > 1
            rows[half] = io.row_at(rows[half]);
#endif
        }
    }

    // Reads only weights, so it may come before the wait.
    DEVICE void move_to(const Io& io, int to_batch, int position, int column, int own_rank) {
        batch = to_batch, first_column = column, rank = own_rank;
        move_down(io, position);
#if CODED
        gain = gain_of(io.weights, STEPS, io.columns);
#endif
        const int own = first_column + threadIdx.x % 32 * RUN;
        if (SAME_WEIGHTS) by_group = io.store_weights(batch, 0, own < io.columns ? stored(own) : 0);
    }

    DEVICE void fetch(const Io& io, int group) {
        UNROLL for (int run = 2 * group; run < 2 * group + 2; ++run) {
            if (group >= GROUPS || !finishes(io, run)) continue;
            if (!SAME_WEIGHTS) by_run[run] = io.store_weights(batch, row(run), stored(column(run)));
            loads[run] = io.store_loads(batch, row(run), stored(column(run)));
        }
    }

    // The groups that have been fetched once `done` groups of the warp's sums are finished.
    static DEVICE constexpr int fetched(int done) { return GROUPS_AHEAD + done * GROUPS_FREED; }

    // `before` counts the groups of the slabs that the warp has finished before this one.
    DEVICE void fetch_ahead(const Io& io, int before = 0) {
        EACH(g, GROUPS) if (g < fetched(before) - before) fetch(io, g);
    }

    DEVICE Io::store_Weights weights_of(int group) const {
        Io::store_Weights weights;
        u32 words[(sizeof(weights) + 3) / 4];
        if constexpr (SAME_WEIGHTS && sizeof(weights) >= 4) {
            memcpy(words, &by_group, sizeof(weights));
            EACH(i, sizeof(weights) / 4) words[i] = __shfl_sync(ALL_LANES, words[i], 4 * group + threadIdx.x % 4);
            memcpy(&weights, words, sizeof(weights));
        }
        return weights;
    }

    DEVICE void finish(const Io& io, const Sum (&acc)[GROUPS * 16], int before = 0) {
        int next = fetched(before) - before;
        EACH(g, GROUPS) {
            if (next == g) fetch(io, next++);
            const Io::store_Weights weights = weights_of(g);
            UNROLL for (int run = 2 * g; run < 2 * g + 2; ++run) {
                Sum sums[RUN];
                EACH(i, RUN) sums[i] = CODED ? Sum(acc[accumulator(run, i)] * gain) : acc[accumulator(run, i)];
                if (!finishes(io, run)) continue;
                const Io::store_Weights& own = SAME_WEIGHTS ? weights : by_run[run];
                io.store_with(batch, row(run), stored(column(run)), sums, own, loads[run]);
            }
            EACH(i, GROUPS_FREED) if (next < fetched(before + g + 1) - before) fetch(io, next++);
        }
    }
};
