// A product with packed weights on wgmma: 8-bit, 16-bit or TF32 operands, the rows counted on the device.
//
// The weights are PADDED_COLUMNS lines for each step, ready to be copied. The grid is fixed, and each cluster loops
// over the tiles that exist. Its blocks either divide a tile's depth (SPLIT_K), or take tiles one below the other and
// load half of the weights each (PAIRED). A stage is one tile of A and SHIFTS tiles of B: see gemm_image.cuh.
//
// A warp multiplies and stores STACK slabs of 16 rows, 64 apart. The CONSUMERS warpgroups divide a tile's rows, or with
// ALTERNATE take whole tiles in turn, so that one's epilogue hides behind the other's products. Those, and
// tiles that are TURNED or whose results are HELD, have the epilogue of gemm_overlap.cuh.
//
// Tiles are numbered along the rows of a stripe that is STRIPE tiles wide, and then stripe by stripe, so that what the
// card works on at one time stays in the L2 cache. With `io.backwards`, the last rows come first; as a constant, it
// would have many layers compiled twice.
//
// With NARROWS, the tiles of a last turn that would leave half of the clusters idle are cut into two or three pieces,
// side by side, which take narrower instructions.
//
// CODED weights land in a ring of their own, LANDED long, and the four warps that load widen them into the tiles of B.
// With TURNED they land in the stages, for gemm_turned.cuh. Rows and columns then change their parts: a pair of blocks
// lies side by side and shares A, and a tile is cut into two or four pieces, one below the other.
//
// The host defines the capitals and Io::wgmma. With GATHERED, gemm_image.cuh supplies A; otherwise TMA does.
#include "gemm_epilogue.cuh"
#include "gemm_mixed.cuh"
#include "pipeline.cuh"
#define OVERLAPS (HELD || ALTERNATE || TURNED)
#if OVERLAPS
#include "gemm_overlap.cuh"
#endif
#define WIDENS (CODED && !TURNED)

// With a last turn of its own, an NVRTC before 12.4 waits after every wgmma.
#if __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ < 1204
#undef NARROWS
#define NARROWS false
#endif
// Each pause is a loop of its own. Nine took twice as long to compile, and made none of four large models quicker on an
// H200; with two, bert_large took 2% longer.
constexpr int MOST_PAUSES = 3;

// The blocks of a pair, and how they lie.
constexpr int SHARERS = PAIRED ? 2 : 1, BESIDE = TURNED ? SHARERS : 1, BELOW = SHARERS / BESIDE;
constexpr int TILES_ACROSS = ceil_div(Io::columns, BESIDE * TILE_N), CLUSTER = SHARERS * SPLIT_K;
constexpr int TEAMS = ALTERNATE ? CONSUMERS : 1, TEAM_WARPS = 4 * CONSUMERS / TEAMS, STACK = TILE_M / 16 / TEAM_WARPS;
constexpr int GROUPS = TILE_N / GROUP, RUNS = 2 * GROUPS, FINEST = TURNED ? 4 : 3;
constexpr int HALF = ceil_div(GROUPS, 2), THIRD = ceil_div(GROUPS, 3);
constexpr int MOST_PIECES = TURNED ? FINEST : ceil_div(GROUPS, THIRD);
static_assert(TILE_M % 64 == 0 && TILE_N % GROUP == 0 && STEPS >= SPLIT_K);
static_assert(SPLIT_K == 1 || (STACK == 1 && TEAMS == 1 && !PAIRED && STRIPE == TILES_ACROSS));
static_assert(!CODED || !(GATHERED || WIDENS && PAIRED));
static_assert(!GUARDED || (STRIPE == TILES_ACROSS && !NARROWS));

#if GATHERED || IN_PARTS
#include "gemm_groups.cuh"
#include "gemm_image.cuh"
#else
constexpr int SHIFT_LINES = 0;
#endif

#if GATHERED
struct Loader : Gatherer<WARPGROUP> {
    static constexpr int ARRIVALS = WARPGROUP;

    static DEVICE bool takes_part(int) { return true; }
    // The thread that loads a step's weights. The warps take turns, so that none falls behind.
    static DEVICE bool leads(u32 step, int warp) { return step % 4 == warp % 4 && elect(); }
    DEVICE void load(const Io& io, const Io&, Chunk* tile, int step, Barrier& full) const {
        Gatherer::load(io, tile, step);
        full.arrive_after_copies();
    }
};
#else
struct Loader {
    static constexpr int ARRIVALS = 1, PER_CHUNK = 16 / sizeof(Element);
    u32 first;
    int left;

    static DEVICE bool takes_part(int warp) { return warp % 4 == 0 && elect(); }
    static DEVICE bool leads(u32, int) { return true; }
    // The first of the tile's rows that this block loads.
    static DEVICE int own_rows() { return blockIdx.x % BESIDE * (TILE_M / BESIDE); }
    DEVICE void move_to(const Io& io, int first_row, int rows, int) {
        first_row += own_rows();
        first = u32(io.image_offset / PER_CHUNK) + u32(min(first_row, rows)) * PITCH;
        // On an H200, TMA takes 6 ns to fill a line with zeros. So rows past the last get whatever follows it: their
        // sums are not stored. Only a product in parts looks at its rows.
        left = IN_PARTS ? rows - first_row : TILE_M;
    }
    DEVICE void load(const Io&, const TensorMap& map, Chunk* tile, int step, Barrier& full) const {
        full.arrive_expecting(TILE_M * LINE * 16);
        load_rows<TILE_M / BESIDE, USES_UP, BESIDE>(tile + own_rows() * LINE, map, first, PITCH, left,
                                                    step * LINE * PER_CHUNK, full);
    }
};
#endif

struct Stage {
    Chunk a[(TILE_M + (SHIFTS > 1 ? 8 : 0)) * LINE],
        b[SHIFTS][TURNED ? ceil_div(chunks_of(TILE_N), 64) * 64 : LINES_EACH * TILE_N * LINE];
};

struct Shared {
    Stage stages[STAGES];
#if SPLIT_K > 1
    uint4 partial[TEAM_WARPS][(RUNS + SPLIT_K - 1) / SPLIT_K][SPLIT_K - 1][2][32];
    Barrier sent[TEAM_WARPS], summed[TEAM_WARPS];
#endif
#if OVERLAPS
    ColumnWeights columns[4 * CONSUMERS];
#endif
    Ring<STAGES, SHARERS> ring;
#if WIDENS
    Chunk records[LANDED][chunks_of(TILE_N)];
    Barrier landed[LANDED];

    DEVICE Chunk* weights(u32 stage, int) { return records[stage]; }
    DEVICE Barrier& weights_barrier(u32 stage) { return landed[stage]; }
#else
    DEVICE Chunk* weights(u32 stage, int shift) { return stages[stage].b[shift]; }
    DEVICE Barrier& weights_barrier(u32 stage) { return ring.full[stage]; }
#endif
};

// Brings this block's share of the next product's weights into the L2 cache.
DEVICE void prefetch_upcoming(const Io& io) {
    const u32 bytes = io.upcoming_bytes;
    const u32 share = min((bytes / gridDim.x + 1024) & ~1023u, u32(MOST_UPCOMING_BYTES)), from = blockIdx.x * share;
    if (from < bytes) prefetch_to_l2(io.upcoming + from, min(share, bytes - from));
}

struct Block {
    Shared& s;
    const Io& io;
    const int warp = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0);
    const int rank = blockIdx.x % SPLIT_K, sharer = blockIdx.x % SHARERS;
    const int first_tile = blockIdx.x / CLUSTER, clusters = gridDim.x / CLUSTER;
    const int first_step = STEPS * rank / SPLIT_K;
    const int steps = STEPS % SPLIT_K == 0 ? STEPS / SPLIT_K : STEPS * (rank + 1) / SPLIT_K - first_step;
    const int prefetched = min(steps, WIDENS ? LANDED : STAGES);

    struct Corner {
        int row, column, groups, height = TILE_M;
    };

    // Clusters take pieces of work in turn: first `whole` tiles, and then the `cuts` pieces of each other one.
    struct Pieces {
        int whole, cuts, count;
    };

    DEVICE Pieces pieces_of(int rows) const {
        const int tiles = ceil_div(rows, BELOW * TILE_M) * TILES_ACROSS;
        if (!NARROWS) return {tiles, 2, tiles};
        const int rest = u32(tiles) % u32(clusters);
        if (2 * rest > clusters) return {tiles, 2, tiles};
        const int cuts = MOST_PIECES * rest <= clusters ? MOST_PIECES : 2;
        return {tiles - rest, cuts, tiles + rest * (cuts - 1)};
    }

    DEVICE Corner corner_of(const Pieces& pieces, int piece) const {
        if (!NARROWS || piece < pieces.whole) return corner_of(piece);
        const u32 late = piece - pieces.whole, tile = pieces.cuts > 2 ? late / FINEST : late / 2;
        const int number = late - tile * pieces.cuts, height = TILE_M / (pieces.cuts > 2 ? FINEST : 2);
        const Corner whole = corner_of(pieces.whole + tile);
        if (TURNED) return {whole.row + number * height, whole.column, whole.groups, height};
        const int width = pieces.cuts > 2 ? THIRD : HALF, first = number * width;
        const int groups = min(width, whole.groups - first);
        // A piece past the last column becomes one below the last row.
        if (groups <= 0) return {int(io.positions), 0, 1};
        return {whole.row, whole.column + first * GROUP, groups};
    }

    // With one stripe it needs no size, so a block knows its first weights before the wait.
    DEVICE Corner corner_of(u32 tile) const {
        u32 first = 0, down = tile / STRIPE, across = tile % STRIPE;
        if constexpr (STRIPE < TILES_ACROSS) {
            constexpr u32 WHOLE = (TILES_ACROSS - 1) / STRIPE, LAST = TILES_ACROSS - WHOLE * STRIPE;
            const u32 height = max(ceil_div(io.positions, BELOW * TILE_M), 1), stripe = min(down / height, WHOLE);
            const u32 rest = tile - stripe * height * STRIPE;
            first = stripe * STRIPE;
            down = stripe < WHOLE ? rest / STRIPE : rest / LAST, across = stripe < WHOLE ? across : rest % LAST;
        }
        if (SPLIT_K == 1 && io.backwards) {
            const u32 height = ceil_div(io.positions, BELOW * TILE_M);
            if (down < height) down = height - 1 - down;
        }
        const int column = int((first + across) * BESIDE + sharer % BESIDE) * TILE_N;
        const int groups = WHOLE_TILES ? GROUPS : min(GROUPS, (PADDED_COLUMNS - column) / GROUP);
        return {int(down * BELOW + sharer % BELOW) * TILE_M, column, groups};
    }

    // Each of SHARES blocks loads its share for all.
    template <int SHARES> DEVICE void load_weights(const Corner& corner, int step, u32 stage) const {
        const u32 chunks = chunks_of(corner.groups * GROUP), column = corner.column;
        const Chunk* from =
            io.weights + u64(first_step + step) * SHIFTS * chunks_of(PADDED_COLUMNS) + chunks_of(column);
        Barrier& full = s.weights_barrier(stage);
        full.arrive_expecting(SHIFTS * chunks * 16);
        const auto copy = [&](Chunk* to, const Chunk* from, u32 chunks) {
            const u32 share = chunks / SHARES, own = sharer * share;
            if constexpr (SHARES == 1) bulk_load(to, from, chunks * 16, full);
            else bulk_load_for_all<SHARES>(to + own, from + own, share * 16, full);
        };
        if (Io::tail_sharers > 1 && first_step + step == STEPS - 1) {
            ROLLED for (u32 at = 0, group = column / GROUP; at < chunks; at += chunks_of(GROUP), ++group) {
                copy(s.weights(stage, 0) + at, from + at + tail_shift<Io::tail_sharers>(group), chunks_of(GROUP));
            }
            return;
        }
        EACH(i, SHIFTS) copy(s.weights(stage, i), from + i * chunks_of(PADDED_COLUMNS), chunks);
    }

    DEVICE void start() const {
        s.ring.init(Loader::ARRIVALS + 1, TEAM_WARPS);
        if (WIDENS && threadIdx.x < LANDED) s.weights_barrier(threadIdx.x).init(1);
#if SPLIT_K > 1
        if (threadIdx.x < TEAM_WARPS) s.sent[threadIdx.x].init(1), s.summed[threadIdx.x].init(SPLIT_K - 1);
#endif
        open_rings();
        if (CLUSTER > 1) arrive_in_cluster();
        if (warp == 1 && elect()) {
            const Corner corner = NARROWS ? corner_of(pieces_of(io.positions), first_tile) : corner_of(first_tile);
            ROLLED for (int step = 0; step < prefetched; ++step) load_weights<1>(corner, step, step);
        }
        __syncwarp();
        if (CLUSTER > 1) wait_for_cluster();
    }

    // Each role waits for the previous kernel as late as it can.
    template <class Source>
    DEVICE void run(int rows, const Source& a) const {
        const Pieces pieces = pieces_of(rows);
        if (first_tile >= pieces.count) {  // No work, but the prefetch must land before the block gives up its memory.
            await_predecessor();
            if (threadIdx.x == 0) prefetch_upcoming(io);
            if (threadIdx.x >= prefetched) return;
            if (!WIDENS) s.ring.full[threadIdx.x].arrive(Loader::ARRIVALS);
            return s.weights_barrier(threadIdx.x).wait(0);
        }
        specialise<CONSUMERS, KEPT_REGISTERS>(
            warp,
            [&] {
                if (WIDENS) widen(rows, pieces, a);
                else if (Loader::takes_part(warp)) load(rows, pieces, a);
            },
            [&] { compute(rows, pieces); });
    }

    template <class Source>
    DEVICE void load(int rows, const Pieces& pieces, const Source& a) const {
        const int tiles = pieces.count;
        Loader loader;
        Cursor<STAGES> at;
        u32 issued = 0;
        for (int tile = first_tile; tile < tiles; tile += clusters) {
            const Corner corner = corner_of(pieces, tile);
            loader.move_to(io, corner.row, rows, corner.column);
            ROLLED for (int step = 0; step < steps; ++step, ++issued, at.advance()) {
                if (issued == 0) await_predecessor();
                if (issued >= prefetched) {
                    s.ring.claim(at);
                    if (Loader::leads(issued, warp)) load_weights<BELOW>(corner, step, at.stage);
                }
                loader.load(io, a, s.stages[at.stage].a, first_step + step, s.ring.full[at.stage]);
                if (step == prefetched - 1 && tile + clusters >= tiles && Loader::leads(issued, warp)) {
                    prefetch_upcoming(io);
                }
            }
        }
        s.ring.close(at);
    }

    // The first warp also loads A, and the second the records. Those are asked for as soon as their place is free, so a
    // stage waits for one trip to memory or for the widening, and not for both in turn.
    template <class Source> DEVICE void widen(int rows, const Pieces& pieces, const Source& a) const {
#if WIDENS
        constexpr int WIDENED = 13;
        Loader loader;
        Cursor<STAGES> at;
        Cursor<LANDED> from, to;
        to.skip(prefetched);
        int next_tile = first_tile, next_step = prefetched, on_the_way = prefetched;
        Corner next = corner_of(pieces, next_tile);
        for (int tile = first_tile; tile < pieces.count; tile += clusters) {
            const Corner corner = corner_of(pieces, tile);
            loader.move_to(io, corner.row, rows, corner.column);
            ROLLED for (int step = 0; step < steps; ++step, at.advance(), from.advance()) {
                s.landed[from.stage].wait(from.parity);
                widen_groups<GROUPS>(s.records[from.stage], s.stages[at.stage].b[0], warp % 4, [&] {
                    Barrier& full = s.ring.claim(at);
                    if (Loader::takes_part(warp)) {
                        if (tile == first_tile && step == 0) await_predecessor();
                        loader.load(io, a, s.stages[at.stage].a, first_step + step, full);
                        if (step == prefetched - 1 && tile + clusters >= pieces.count) prefetch_upcoming(io);
                    }
                    __syncwarp();
                });
                fence_async_proxy();
                __syncwarp();
                sync_at<WARPGROUP>(WIDENED);
                if (warp % 4 == 2 && elect()) s.ring.full[at.stage].arrive();
                if (warp % 4 != 1) continue;
                ROLLED for (--on_the_way; on_the_way < LANDED; ++on_the_way, ++next_step, to.advance()) {
                    if (next_step == steps) {
                        if (next_tile + clusters >= pieces.count) break;
                        next = corner_of(pieces, next_tile += clusters), next_step = 0;
                    }
                    if (elect()) load_weights<1>(next, next_step, to.stage);
                }
            }
        }
#endif
    }

    // The first of the tile's rows that the warpgroup multiplies.
    DEVICE int group_row() const { return ALTERNATE ? 0 : warp / 4 * 64; }

#if OVERLAPS
    DEVICE void compute(int, const Pieces& pieces) const {
        // The epilogue's loads have the last quarter of the steps to arrive in, or else the wait for a turn.
        constexpr bool EARLY = ALTERNATE && SHALLOW;
        constexpr int LAST = EARLY ? 0 : ceil_div(3 * STEPS, 4), PAUSES = lesser(LAST, MOST_PAUSES);
        // A warp's slabs and their groups, in a tile and in a piece.
        constexpr int SLABS = TURNED ? TILE_M / 32 : STACK, WIDTH = TURNED ? 1 : GROUPS;
        constexpr int PIECE_SLABS = TURNED ? SLABS / 2 : SLABS, PIECE_WIDTH = ceil_div(WIDTH, 2);
        const int team = warp / TEAM_WARPS % TEAMS, own_row = TURNED ? 0 : group_row() + warp % 4 * 16;
        const int own_column = TURNED ? warp * RECORD_COLUMNS : 0;
        const Turns<TEAMS> turns(team);
        Pile<SLABS, WIDTH, false> pile(io, s.columns[warp]);
        Cursor<STAGES> at;
        at.skip(team * steps);
        await_predecessor();
        int tile = first_tile + team * clusters;
        const auto look_at = [&](int tile) {
            const Corner corner = corner_of(tile);
            pile.look_at(io, tile < pieces.whole ? corner.row + own_row : 0, corner.column);
        };
        if (LOOKS_AHEAD) look_at(tile);
        ROLLED for (; tile < pieces.whole; tile += TEAMS * clusters) {
            const Corner corner = corner_of(tile);
            if (LOOKS_AHEAD) pile.move_on(), look_at(tile + clusters);
            else pile.move_to(io, corner.row + own_row, corner.column + own_column);
            if (EARLY) pile.meanwhile<1>(io, 0);
            Sum acc[SLABS][WIDTH * 16];
            multiply<1, PAUSES, LAST>(at, turns, acc, [&](int pause) { pile.meanwhile<PAUSES>(io, pause); });
            if (ALTERNATE) at.skip((TEAMS - 1) * steps);
            pile.finish(io, acc, tile + clusters >= pieces.whole);
        }
#if NARROWS
        if (tile >= pieces.count) return;
        const Corner corner = corner_of(pieces, tile);
        Pile<PIECE_SLABS, PIECE_WIDTH, true> piece(io, s.columns[warp]);
        piece.move_to(io, corner.row + own_row, corner.column + own_column, corner.groups, corner.height);
        piece.meanwhile<1>(io, 0);
        Sum acc[PIECE_SLABS][PIECE_WIDTH * 16] = {};
        pin(acc);  // Or else NVRTC 12 waits after every wgmma.
        if (MOST_PIECES > 2 && pieces.cuts > 2) multiply<FINEST>(at, turns, acc);
        else multiply<2>(at, turns, acc);
        piece.finish(io, acc, true);
#endif
    }
#else
    DEVICE void compute(int rows, const Pieces& pieces) const {
        const int tiles = pieces.count;
        Cursor<STAGES> at;
        for (int tile = first_tile, round = 0; tile < tiles; tile += clusters, ++round) {
            const Corner corner = corner_of(tile);
            const int first_row = corner.row + warp * 16;
            Slab<GROUPS> slab;
            slab.move_to(io, 0, first_row, corner.column, rank);
            if (round == 0) await_predecessor();
            slab.fetch_ahead(io);

            Sum acc[1][GROUPS * 16];
            multiply<1>(at, Turns<1>(0), acc);
            if (first_row >= rows) continue;  // With SPLIT_K, so it is in this block's later tiles.
#if SPLIT_K > 1
            reduce(warp, round % 2, corner_of(tile + clusters).row + warp * 16 < rows, acc[0]);
#endif
#if GATHERED || IN_PARTS
            separate_groups<WARPGROUP>(io, slab, first_row, rows, acc[0]);
#endif
            slab.finish(io, acc[0]);
        }
    }
#endif

    // The first of so many PIECES of the tile in a stage.
    template <int PIECES, int PAUSES = 0, int LAST = 0, int SLABS, int COUNT, class Meanwhile = int>
    DEVICE void multiply(Cursor<STAGES>& at, const Turns<TEAMS>& turns, Sum (&acc)[SLABS][COUNT],
                         Meanwhile meanwhile = 0) const {
#if IN_PARTS
        multiply_parts(s.ring, s.stages, at, steps, 16 * warp, acc[0]);
#elif TURNED
        const auto issue = [&](u32 stage, bool accumulate) {
            const Stage& own = s.stages[stage];
            const Descriptor rows = descriptor(shared_address(own.a));
            Turned::issue((Sum(&)[TILE_M / 2 / PIECES])acc, own.b[0] + warp * RECORD, rows, accumulate);
        };
        multiply_stages<false, PAUSES, LAST>(s.ring, at, steps, turns, acc, issue, meanwhile);
#else
        constexpr int WIDTH = ceil_div(GROUPS, PIECES);
        const auto issue = [&](u32 stage, bool accumulate) {
            const Descriptor a = descriptor(shared_address(s.stages[stage].a + group_row() * LINE));
            const Descriptor b = descriptor(shared_address(s.stages[stage].b));
            // The swizzle follows from the address, so A may start at any line.
            EACH(shift, SHIFTS) EACH(i, LINE / 2) EACH(slab, STACK) {
                const Descriptor a_at = a + (64 * slab + shift * SHIFT_LINES) * LINE + 2 * i;
                const Descriptor b_at = b + shift * TILE_N * LINE + 2 * i;
                multiply_tiles((Sum(&)[WIDTH * 16])acc[slab], a_at, b_at, accumulate || shift + i > 0);
            }
        };
        multiply_stages<GATHERED, PAUSES, LAST>(s.ring, at, steps, turns, acc, issue, meanwhile);
#endif
    }

#if SPLIT_K > 1
    // Sums each run in the block that finishes it, in a fixed order, so that results repeat bit for bit.
    DEVICE void reduce(int slab, u32 parity, bool again, Sum (&acc)[GROUPS * 16]) const {
        const int lane = threadIdx.x % 32;
        auto& partial = s.partial[slab];
        if (elect()) s.sent[slab].arrive_expecting((RUNS + SPLIT_K - 1 - rank) / SPLIT_K * sizeof(partial[0]));
        s.summed[slab].wait(parity ^ 1);
        EACH(run, RUNS) {
            const int owner = run % SPLIT_K;
            if (owner == rank) continue;
            UNROLL for (int i = 0; i < RUN; i += 4) {
                const int at = accumulator(run, i);
                const auto values = narrow<Sum, 4>({{acc[at], acc[at + 1], acc[at + 4], acc[at + 5]}});
                send(owner, &partial[run / SPLIT_K][rank - (rank > owner)][i / 4][lane], values.words, s.sent[slab]);
            }
        }
        s.sent[slab].wait<true>(parity);
        EACH(run, RUNS) {
            if (run % SPLIT_K != rank) continue;
            UNROLL for (auto& from : partial[run / SPLIT_K])
                UNROLL for (int i = 0; i < RUN; i += 4) {
                    const int at = accumulator(run, i);
                    const auto v = ::load<4>((const Sum*)&from[i / 4][lane]);
                    acc[at] += v[0], acc[at + 1] += v[1], acc[at + 4] += v[2], acc[at + 5] += v[3];
                }
        }
        __syncwarp();
        // After their last tile the others may have exited, and their shared memory with them.
        if (again && lane < SPLIT_K && lane != rank) s.summed[slab].arrive_in_block(lane);
    }
#endif
};

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT)
#if SPLIT_K > 1 || PAIRED
        __cluster_dims__(CLUSTER, 1, 1)
#endif
        gemm_wgmma(PARAMETERS) {
    release_successor();
    Io io(ARGUMENTS);
    const Block block{shared_memory<Shared>(), io};
#if GATHERED
    const Io& a = io;
#else
    if (threadIdx.x == 64) prefetch(a);
#endif
    block.start();
    const bool runs = (!GUARDED || io.wait()) && (SHIFTS == 1 || io.rows > 0);
    block.run(runs ? io.positions : 0, a);
}
