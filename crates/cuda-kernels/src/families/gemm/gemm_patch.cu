// A convolution on wgmma whose weights stay in shared memory, and which loads each pixel once for all its taps.
//
// A block keeps TILE_N columns of the weights. Each of its TEAMS warpgroups takes tiles of the output by itself: it
// copies the patch of the image under a tile, multiplies, starts on its next patch and stores. A tile is STACK_Y by
// STACK_X slabs of 64 outputs, which are 8 lines of 8, or for a signal one line.
//
// The pixels of a patch lie an odd number of chunks apart, and those of a line are sorted by their position modulo the
// stride, PHASE of each. So for any tap, 8 neighbouring outputs read 8 different banks. They pass through registers:
// with few columns, wgmma takes longer to fetch them itself than to multiply.
//
// For each instruction, PAIRS has its first chunk along the weights' depth, and DEPTH where the first output finds
// both chunks in the patch, or -1 for one that is only padding.
#include "gemm_epilogue.cuh"
#include "mma.cuh"
#include "pipeline.cuh"

constexpr int GROUPS = TILE_N / GROUP, STACK = STACK_Y * STACK_X, ACROSS = PADDED_COLUMNS / TILE_N;
constexpr int SLAB_X = 64 / SLAB_Y, LINE_PIXELS = PHASE * STRIDE_X, PIXEL = CHANNELS | 1;

struct Shared {
    Chunk weights[STEPS][TILE_N * LINE], patches[TEAMS][SPAN_Y * LINE_PIXELS * PIXEL];
    Barrier landed;
};

struct Corner {
    int picture, y, x;

    DEVICE Corner(const Io& io, int tile) {
        if (BACKWARDS) tile = io.tiles - 1 - tile;
        const int band = io.by_tiles_across.div(tile);
        picture = io.by_tiles_down.div(band);
        y = io.by_tiles_down.mod(band) * (STACK_Y * SLAB_Y), x = io.by_tiles_across.mod(tile) * (STACK_X * SLAB_X);
    }
};

DEVICE void load_patch(const Io& io, u32 patch, Corner corner) {
    constexpr u32 CHUNKS = SPAN_Y * SPAN_X * CHANNELS;
    const int top = corner.y * STRIDE_Y - io.pad_y, left = corner.x * STRIDE_X - io.pad_x;
    const u32 first = ((u32(corner.picture) * io.input_height + top) * io.input_width + left) * PITCH;
    const Chunk* const image = (const Chunk*)(io.image + io.image_offset);
#if PADDED
    const Chunk* const padding = io.repeated_bytes + u8(io.padding()[0]);
#endif
#pragma unroll 4
    for (u32 turn = 0; turn < ceil_div(CHUNKS, WARPGROUP); ++turn) {
        const u32 i = turn * WARPGROUP + threadIdx.x % WARPGROUP;
        if (i >= CHUNKS) continue;
        const u32 channel = i % CHANNELS, y = SPAN_Y > 1 ? i / CHANNELS / SPAN_X : 0, x = i / CHANNELS - y * SPAN_X;
        const u32 to =
            patch + ((y * LINE_PIXELS + x % STRIDE_X * PHASE + x / STRIDE_X) * PIXEL + channel) * CHUNK_BYTES;
        const bool inside = top + y < u32(io.input_height) && left + x < u32(io.input_width);
        const Chunk* from = image + (first + (y * u32(io.input_width) + x) * PITCH + channel);
#if PADDED
        if (!inside) copy_chunk<true>(to, padding, 16);
        else
#endif
        copy_chunk(to, from, inside ? 16 : 0);
    }
    commit_copies();
}

// The pixels of BATCH instructions are loaded while those before them are multiplied.
DEVICE void multiply(u32 patch, u32 weights, Sum (&acc)[STACK][GROUPS * 16]) {
    constexpr int pairs[] = PAIRS, depth[] = DEPTH, ALL = INSTRUCTIONS * STACK;
    const u32 row = threadIdx.x % WARPGROUP / 32 * 16 + threadIdx.x % 16, upper = threadIdx.x % 32 / 16;
    const u32 own = patch + (row / SLAB_X * STRIDE_Y * LINE_PIXELS + row % SLAB_X) * PIXEL * CHUNK_BYTES;
    const Descriptor b = descriptor(weights);
    u32 a[2][BATCH][4];
    EACH(turn, ceil_div(ALL, BATCH)) {
        const int count = lesser(BATCH, ALL - turn * BATCH);
        if (turn >= 2) wgmma_wait<1>();
        EACH(j, count) {
            const int i = (turn * BATCH + j) / STACK, slab = (turn * BATCH + j) % STACK;
            const int first = depth[2 * i], second = depth[2 * i + 1];
            const int pixel = slab / STACK_X * SLAB_Y * STRIDE_Y * LINE_PIXELS + slab % STACK_X * SLAB_X;
            const u32 lane = own + upper * (second < 0 ? 0 : second - first) * CHUNK_BYTES;
            load_matrices(a[turn % 2][j], lane + (pixel * PIXEL + first) * CHUNK_BYTES);
            if (second < 0) a[turn % 2][j][2] = a[turn % 2][j][3] = 0;
        }
        EACH(j, count) pin(a[turn % 2][j]);
        wgmma_fence();
        EACH(j, count) {
            const int i = (turn * BATCH + j) / STACK, slab = (turn * BATCH + j) % STACK;
            Io::wgmma(acc[slab], a[turn % 2][j], b + pairs[i] / LINE * TILE_N * LINE + pairs[i] % LINE, i > 0);
        }
        wgmma_commit();
    }
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) gemm_patch(PARAMETERS) {
    release_successor();
    Io io(ARGUMENTS);
    Shared& s = shared_memory<Shared>();
    const int warp = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0), team = warp / 4;
    const int column = blockIdx.x % ACROSS * TILE_N, blocks = (gridDim.x - 1 - blockIdx.x % ACROSS) / ACROSS + 1;
    if (threadIdx.x == 0) s.landed.init(1);
    open_rings();
    if (warp == 0 && elect()) {
        s.landed.arrive_expecting(sizeof(s.weights));
        ROLLED for (int step = 0; step < STEPS; ++step) {
            bulk_load(s.weights[step], io.weights + (step * PADDED_COLUMNS + column) * LINE, sizeof(s.weights[0]),
                      s.landed);
        }
    }
    __syncwarp();
    Slab<GROUPS> slabs[STACK];
    EACH(i, STACK) slabs[i].move_to(io, 0, 0, column, 0);

    const u32 patch = shared_address(s.patches[team]);
    const int tiles = io.wait() ? io.tiles : 0;
    int tile = team * blocks + blockIdx.x / ACROSS;
    if (tile < tiles) load_patch(io, patch, Corner(io, tile));
    s.landed.wait(0);
    ROLLED while (tile < tiles) {
        const Corner corner(io, tile);
        EACH(i, STACK) {
            EACH(half, 2) {
                const u32 row = warp % 4 * 16 + half * 8 + threadIdx.x % 32 / 4;
                const int y = corner.y + i / STACK_X * SLAB_Y + row / SLAB_X;
                const int x = corner.x + i % STACK_X * SLAB_X + row % SLAB_X;
                const bool exists = y < io.height && x < io.width;
                slabs[i].rows[half] = exists ? (corner.picture * io.height + y) * io.width + x : 0x7fffffff;
            }
            slabs[i].fetch_ahead(io);
        }
        wait_for_copies<0>();
        sync_at<WARPGROUP>(1 + team);
        Sum acc[STACK][GROUPS * 16];
        multiply(patch, shared_address(s.weights), acc);
        wgmma_wait<0>();
        pin(acc);
        tile += TEAMS * blocks;
        if (tile < tiles) {
            sync_at<WARPGROUP>(1 + team);
            load_patch(io, patch, Corner(io, tile));
        }
        EACH(i, STACK) slabs[i].finish(io, acc[i]);
    }
}
