// A product of two batches of matrices on wgmma: 16-bit operands in aligned chunks, summed in fp32, every size counted
// on the device.
//
// Strides change from call to call, so a warpgroup copies the tiles, as memory has them: wgmma transposes those whose
// chunks run across the depth. Each warp of the others multiplies and stores a slab of 16 rows.
#include "gemm_epilogue.cuh"
#include "pipeline.cuh"

constexpr int CONSUMERS = TILE_M / 64, GROUPS = TILE_N / GROUP, STEP = 64, PANEL = STEP * LINE;

// One step of LINES rows of A or columns of B. Unless ALONG_DEPTH, it is panels of 64 of those, with a line for each
// depth.
template <int LINES, bool ALONG_DEPTH> struct Operand {
    Chunk chunks[LINES * LINE];

    // `from` is the first element, and `lines` and `depth` count from there. What lies beyond them becomes zeros.
    DEVICE void load(const Element* from, i64 line_stride, i64 depth_stride, int lines, int depth) {
        constexpr int APART = WARPGROUP / LINE, HEIGHT = ALONG_DEPTH ? LINES : STEP;
        const int line = threadIdx.x % WARPGROUP / LINE, chunk = threadIdx.x % LINE;
        const i64 pitch = ALONG_DEPTH ? line_stride : depth_stride;
        const int height = (ALONG_DEPTH ? lines : depth) - line, width = (ALONG_DEPTH ? depth : lines) - 8 * chunk;
        const u32 to = shared_address(chunks + swizzled(line, chunk));
        from += line * pitch + 8 * chunk;
        EACH(down, HEIGHT / APART) EACH(panel, LINES / HEIGHT) {
            const u32 bytes = down * APART < height ? 2 * min(max(width - 64 * panel, 0), 8) : 0;
            const u32 at = to + 16 * (panel * PANEL + down * APART * LINE);
            copy_chunk(at, from + down * APART * pitch + 64 * panel, bytes);
        }
    }

    // From a line that is a multiple of 64, for instruction `i` of the step.
    DEVICE Descriptor at(int line, int i) const {
        return descriptor(shared_address(chunks + line * LINE), 16 * PANEL) + i * (ALONG_DEPTH ? 2 : 16 * LINE);
    }
};

struct Shared {
    struct {
        Operand<TILE_M, A_ALONG_DEPTH> a;
        Operand<TILE_N, B_ALONG_DEPTH> b;
    } stages[STAGES];
    Ring<STAGES> ring;
};

// B's lines are not permuted as gemm_epilogue.cuh expects, so the four threads of a row transpose their pairs of sums.
DEVICE void gather_runs(f32 (&acc)[GROUPS * 16]) {
    EACH(step, 2) EACH(i, GROUPS * 16) {
        const int other = i | 4 << step;
        if (other == i) continue;
        const bool upper = threadIdx.x >> step & 1;
        const f32 traded = __shfl_xor_sync(ALL_LANES, upper ? acc[i] : acc[other], 1 << step);
        acc[i] = upper ? traded : acc[i], acc[other] = upper ? acc[other] : traded;
    }
}

template <class Visit> DEVICE void each_tile(const Io& io, Visit visit) {
    const u32 across = ceil_div(io.columns, TILE_N), down = ceil_div(io.rows, TILE_M);
    ROLLED for (u32 tile = blockIdx.x; tile < io.batches * down * across; tile += gridDim.x) {
        const int batch = tile / across / down;
        visit(batch, int(tile / across - batch * down) * TILE_M, int(tile % across) * TILE_N);
    }
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT) gemm_batches(PARAMETERS) {
    release_successor();
    Io io(ARGUMENTS);
    Shared& s = shared_memory<Shared>();
    s.ring.init(WARPGROUP, 4 * CONSUMERS);
    open_rings();
    if (!io.wait()) return;
    const int warp = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0);
    const int steps = max(ceil_div<int>(io.depth, STEP), 1);  // Without depth, a step of zeros.
    Cursor<STAGES> at;

    const auto load = [&](int batch, int row, int column) {
        const Element* a = io.a + io.a_start(batch)[0] + i64(row) * io.a_line_stride;
        const Element* b = io.b + io.b_start(batch)[0] + i64(column) * io.b_line_stride;
        ROLLED for (int depth = 0; depth < steps * STEP; depth += STEP, at.advance()) {
            Barrier& full = s.ring.claim(at);
            auto& stage = s.stages[at.stage];
            stage.a.load(a, io.a_line_stride, io.a_depth_stride, io.rows - row, io.depth - depth);
            stage.b.load(b, io.b_line_stride, io.b_depth_stride, io.columns - column, io.depth - depth);
            full.arrive_after_copies();
            a += i64(STEP) * io.a_depth_stride, b += i64(STEP) * io.b_depth_stride;
        }
    };
    const auto compute = [&](int batch, int row, int column) {
        Slab<GROUPS> slab;
        slab.move_to(io, batch, row + 16 * warp, column, 0);
        slab.fetch_ahead(io);
        f32 acc[GROUPS * 16];
        multiply_stages<true>(s.ring, at, steps, Turns<1>(0), acc, [&](u32 stage, bool accumulate) {
            const auto& [a, b] = s.stages[stage];
            EACH(i, LINE / 2) Io::wgmma(acc, a.at(warp / 4 * 64, i), b.at(0, i), accumulate || i > 0);
        });
        gather_runs(acc);
        slab.finish(io, acc);
    };
    specialise<CONSUMERS, 0>(warp, [&] { each_tile(io, load); }, [&] { each_tile(io, compute); });
}
