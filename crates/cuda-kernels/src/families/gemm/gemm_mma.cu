// A product on mma.sync: 8-bit, 16-bit or TF32 operands, every size counted on the device.
//
// The grid is fixed, and blocks loop over the tiles that exist. All warps load, STAGES - 1 steps ahead, and the first
// steps of a tile arrive while the tile before it is stored. A warp multiplies WARP_M rows by WARP_N columns, a layer
// of two chunks at a time, while it reads the next layer's fragments. SPLIT_K warps divide the layers of each step.
//
// With GATHERED, A is an image and B is packed weights, as in gemm_wgmma.cu; otherwise both are batches of matrices
// with any strides. CODED weights are widened into one more tile, a step at a time. The host defines the capitals.
#include "gemm_epilogue.cuh"
#include "mma.cuh"

constexpr int SLABS = WARP_M / 16, GROUPS = WARP_N / GROUP, RUNS = 2 * GROUPS, LAYERS = LINE / 2 / SPLIT_K;
constexpr int TEAM = THREADS / 32 / SPLIT_K, WARPS_ACROSS = TILE_N / WARP_N;
// Tiles are numbered down the columns of a band of so many, so that what the card works on stays in the L2 cache.
constexpr u32 BAND = 8;

struct Stage {
    Chunk a[TILE_M * LINE], b[chunks_of(TILE_N)];
};
static_assert(HELD_STAGES * sizeof(Stage) + CODED * TILE_N * LINE_BYTES <= SHARED_BYTES);
static_assert((SPLIT_K - 1) * TILE_M * TILE_N * sizeof(Sum) <= SHARED_BYTES);

struct Corner {
    int batch, row, column;
};

#if GATHERED
#include "gemm_groups.cuh"
#include "gemm_image.cuh"

struct Loader {
    Gatherer<THREADS> gatherer;
    const Chunk* weights;
    u32 chunks, first_group;

    static DEVICE int steps(const Io&) { return STEPS; }
    DEVICE void move_to(const Io& io, Corner corner) {
        gatherer.move_to(io, corner.row, io.rows, corner.column);
        weights = io.weights + chunks_of(corner.column) + threadIdx.x,
        chunks = chunks_of(PADDED_COLUMNS - corner.column);
        first_group = corner.column / GROUP;
    }
    DEVICE void load_a(const Io& io, Stage& stage, int step) const { gatherer.load(io, stage.a, step); }
    // What lies past the last column is left as it is: no sum of it is stored.
    DEVICE void load_b(Stage& stage, int step, int half) const {
        constexpr u32 ALL = chunks_of(TILE_N), TURNS = ceil_div(ALL, THREADS);
        const Chunk* from = weights + u64(step) * chunks_of(PADDED_COLUMNS);
        EACH(turn, TURNS) {
            const u32 i = turn * THREADS + threadIdx.x;
            if (2 * turn / TURNS != half || ((turn + 1) * THREADS > ALL && i >= ALL)) continue;
            const int shift = step == STEPS - 1 ? tail_shift<Io::tail_sharers>(first_group + i / chunks_of(GROUP)) : 0;
            if (WHOLE_TILES || i < chunks) copy_chunk(shared_address(stage.b + i), from + turn * THREADS + shift, 16);
        }
    }
};

// Brings this block's share of the next product's weights into the L2 cache.
DEVICE void prefetch_upcoming(const Io& io) {
    const u32 bytes = io.upcoming_bytes, share = min((bytes / gridDim.x + 1024) & ~1023u, u32(MOST_UPCOMING_BYTES));
    const u32 end = min((blockIdx.x + 1) * share, bytes);
    ROLLED for (u32 at = blockIdx.x * share + threadIdx.x * 64; at < end; at += THREADS * 64) {
        asm volatile("prefetch.global.L2 [%0];" ::"l"(io.upcoming + at));
    }
}
#else
template <int BYTES> struct BitsOf { typedef u32 type; };
template <> struct BitsOf<2> { typedef u16 type; };
typedef BitsOf<sizeof(Element)>::type Bits;

// A matrix whose lines are the rows of A or the columns of B.
struct Matrix {
    const Bits* elements;
    i64 line_stride, depth_stride;
    int lines, depth;

    // Neighbouring threads take neighbours in memory: along the depth if ALONG_DEPTH, else along the lines.
    template <int LINES, bool ALONG_DEPTH, bool PERMUTED>
    DEVICE void load(Chunk* tile, int first_line, int step) const {
        constexpr int PER_CHUNK = 16 / sizeof(Element);
#pragma unroll 2
        for (u32 i = threadIdx.x; i < LINES * LINE; i += THREADS) {
            const u32 line = ALONG_DEPTH ? i / LINE : i % LINES, chunk = ALONG_DEPTH ? i % LINE : i / LINES;
            const int k = (step * LINE + chunk) * PER_CHUNK;
            const int count = first_line + int(line) < lines ? min(max(depth - k, 0), PER_CHUNK) : 0;
            const Bits* from = elements + (first_line + line) * line_stride + k * depth_stride;
            Chunk* to = tile + swizzled(PERMUTED ? line_of(line) : line, chunk);
            if (ALONG_DEPTH && depth_stride == 1 && reinterpret_cast<u64>(from) % 16 == 0) {
                copy_chunk(shared_address(to), from, count * sizeof(Element));
                continue;
            }
            u32 words[4] = {};
            EACH(e, PER_CHUNK)
                if (e < count) words[e * 4 / PER_CHUNK] |= u32(from[e * depth_stride]) << e * sizeof(Element) % 4 * 8;
            *to = Chunk{words[0], words[1], words[2], words[3]};
        }
    }
};

struct Loader {
    Matrix a, b;
    int row, column;

    static DEVICE int steps(const Io& io) { return ceil_div(io.depth, LINE * 16 / sizeof(Element)); }
    DEVICE void move_to(const Io& io, Corner corner) {
        const int rows = io.rows, columns = io.columns, depth = io.depth;
        a = {(const Bits*)io.a + io.a_start(corner.batch)[0], io.a_line_stride, io.a_depth_stride, rows, depth};
        b = {(const Bits*)io.b + io.b_start(corner.batch)[0], io.b_line_stride, io.b_depth_stride, columns, depth};
        row = corner.row, column = corner.column;
    }
    DEVICE void load_a(const Io&, Stage& stage, int step) const {
        a.load<TILE_M, A_ALONG_DEPTH, false>(stage.a, row, step);
    }
    DEVICE void load_b(Stage& stage, int step, int half) const {
        if (half == 0) b.load<TILE_N, B_ALONG_DEPTH, true>(stage.b, column, step);
    }
};

DEVICE void prefetch_upcoming(const Io&) {}
#endif

typedef Sum Sums[SLABS][GROUPS * 16];

// A warp's share of one layer.
struct Fragments {
    u32 a[SLABS][4], b[LINES_EACH * WARP_N / 16][4];

    DEVICE void multiply(Sums& acc) const {
#if IN_PARTS
        EACH(i, SLABS) {
            const Parts parts(a[i]);
            EACH(j, WARP_N / 8) parts.add(acc[i] + 4 * j, b[j]);
        }
#else
        EACH(j, WARP_N / 8) EACH(i, SLABS) {
            Mma<Element, WeightOf<Element>>::add(acc[i] + 4 * j, a[i], b[j / 2][j % 2 * 2], b[j / 2][j % 2 * 2 + 1]);
        }
#endif
    }
};

struct Block {
    Stage* stages;
    const Io& io;
    const int warp = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0), lane = threadIdx.x % 32;
    const int rank = SPLIT_K > 1 ? warp / TEAM : 0, steps = Loader::steps(io);
    const int own_row = warp % TEAM / WARPS_ACROSS * WARP_M, own_column = warp % WARPS_ACROSS * WARP_N;
    const u32 own_a = 16 * swizzled(own_row + lane % 16, 2 * LAYERS * rank + lane / 16);
    const u32 own_b =
        16 * swizzled(LINES_EACH * own_column + lane % 8 + lane / 16 * 8, 2 * LAYERS * rank + lane / 8 % 2);
    const u32 across = ceil_div(u32(io.columns), TILE_N), down = ceil_div(u32(io.rows), TILE_M);
    Loader loader;

    DEVICE Corner corner_of(u32 tile) const {
        const u32 batch = GATHERED ? 0 : tile / (down * across), own = tile - batch * down * across;
        const u32 first = own / (BAND * across) * BAND, height = min(down - first, BAND), rest = own - first * across;
        return {int(batch), int(first + rest % height) * TILE_M, int(rest / height) * TILE_N};
    }

    // Asks for a tile's first steps. The `first` tile's weights need not wait for the previous kernel.
    DEVICE void start(Corner corner, bool first) {
        const bool early = first && !GUARDED && __CUDA_ARCH__ >= 900;
        loader.move_to(io, corner);
        ROLLED for (int step = 0; early && step < min(STAGES - 1, steps); ++step) {
            EACH(half, 2) loader.load_b(stages[step], step, half);
        }
        if (early) await_predecessor();
        ROLLED for (int step = 0; step < STAGES - 1; ++step) {
            if (step < steps) loader.load_a(io, stages[step], step);
            if (step < steps && !early) EACH(half, 2) loader.load_b(stages[step], step, half);
            commit_copies();
        }
    }

    // Waits for the next step. All warps have then read the one before it.
    DEVICE void open(Stage& stage) const {
        wait_for_copies<STAGES - 2>();
        __syncthreads();
#if CODED
        widen_tile<TILE_N, THREADS / 32>(stage.b, stages[HELD_STAGES].a, warp);
        __syncthreads();
#endif
    }

    DEVICE Fragments read(const Stage& stage, int layer) const {
        const u32 a = shared_address(stage.a) + (own_a ^ 32 * layer);
        const u32 b = shared_address(CODED ? stages[HELD_STAGES].a : stage.b) + (own_b ^ 32 * layer);
        Fragments fragments;
        EACH(i, SLABS) load_matrices(fragments.a[i], a + i * 16 * LINE_BYTES);
        EACH(j, LINES_EACH * WARP_N / 16) load_matrices(fragments.b[j], b + j * 16 * LINE_BYTES);
        return fragments;
    }

    // Multiplies the step in stage `at`, whose first layer is `in_hand`, and moves on. If it LOADS, it fills the stage
    // that the step before it has left, a part with each layer where the ring is long enough for that.
    template <bool LOADS> DEVICE void take_step(int step, u32& at, Fragments& in_hand, Sums& acc) const {
        constexpr int SPREAD = STAGES > 2 && LAYERS == 4;
        Stage& left = stages[at == 0 ? STAGES - 1 : at - 1];
        EACH(layer, LAYERS) {
            Fragments next;
            if (layer + 1 < LAYERS) next = read(stages[at], layer + 1);
            if (LOADS && layer == 0) loader.load_a(io, left, step + STAGES - 1);
            EACH(half, 2) if (LOADS && layer == SPREAD * (1 + half)) loader.load_b(left, step + STAGES - 1, half);
            if (layer + 1 == LAYERS && (LOADS || step + 1 < steps)) {
                commit_copies();
                at = at + 1 == STAGES ? 0 : at + 1;
                open(stages[at]);
                next = read(stages[at], 0);
            }
            in_hand.multiply(acc);
            in_hand = next;
        }
    }

    DEVICE void multiply(Sums& acc) const {
        if (steps == 0) return;
        u32 at = 0;
        open(stages[0]);
        Fragments in_hand = read(stages[0], 0);
        const int loading = max(steps - (STAGES - 1), 0);
        // The fragments in hand and the next change places with every layer.
#pragma unroll(LAYERS == 1 ? 2 : 1)
        for (int step = 0; step < loading; ++step) take_step<true>(step, at, in_hand, acc);
        ROLLED for (int step = loading; step < steps; ++step) take_step<false>(step, at, in_hand, acc);
    }

    // Sums each run in the warp that finishes it, in a fixed order, through the memory of the stages.
    DEVICE void reduce(Sums& acc) const {
#if SPLIT_K > 1
        auto& partial = reinterpret_cast<Chunk(*)[SLABS][RUNS][SPLIT_K - 1][2][32]>(stages)[warp % TEAM];
        __syncthreads();
        EACH(run, RUNS) {
            const int owner = run % SPLIT_K;
            if (owner == rank) continue;
            EACH(i, SLABS) EACH(half, 2) {
                const Sum* own = acc[i] + accumulator(run, 4 * half);
                save<4>((Sum*)&partial[i][run][rank - (rank > owner)][half][lane], {{own[0], own[1], own[4], own[5]}});
            }
        }
        __syncthreads();
        EACH(run, RUNS) {
            if (run % SPLIT_K != rank) continue;
            EACH(i, SLABS) EACH(from, SPLIT_K - 1) EACH(half, 2) {
                const auto more = load<4>((const Sum*)&partial[i][run][from][half][lane]);
                EACH(j, 4) acc[i][accumulator(run, 4 * half + j)] += more[j];
            }
        }
#endif
    }

    DEVICE void run() {
        const u32 tiles = io.batches * down * across;
        if (blockIdx.x >= tiles) return await_predecessor(), prefetch_upcoming(io);
        Corner corner = corner_of(blockIdx.x);
        start(corner, true);
        prefetch_upcoming(io);
        for (u32 tile = blockIdx.x; tile < tiles;) {
            const int row = corner.row + own_row;
            Slab<GROUPS> slabs[SLABS];
            EACH(i, SLABS) slabs[i].move_to(io, corner.batch, row + 16 * i, corner.column + own_column, rank);
            if (FETCHES_FIRST) EACH(i, SLABS) slabs[i].fetch_ahead(io);
            Sums acc = {};
            multiply(acc);
            if (!FETCHES_FIRST) EACH(i, SLABS) slabs[i].fetch_ahead(io);
            reduce(acc);
            tile += gridDim.x;
            if (tile < tiles) __syncthreads(), corner = corner_of(tile), start(corner, false);
            EACH(i, SLABS) {
#if GATHERED
                separate_groups<THREADS>(io, slabs[i], row + 16 * i, io.rows, acc[i]);
#endif
                slabs[i].finish(io, acc[i]);
            }
        }
    }
};

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT) gemm_mma(PARAMETERS) {
    extern __shared__ __align__(1024) char memory[];
    release_successor();
    Io io(ARGUMENTS);
    if (GUARDED && !io.wait()) return;
    Block{reinterpret_cast<Stage*>(memory), io}.run();
}
