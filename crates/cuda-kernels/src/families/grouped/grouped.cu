// A grouped convolution of a channels-last image on mma.sync, which multiplies each group's own weights and no others.
//
// A block keeps the weights of BLOCK_COLUMNS outputs, which are whole groups or a part of one, and takes tiles of 8
// pixels a line. It copies the patch of the image under a tile, in pieces of PIECE_BYTES. A warp multiplies
// WARP_COLUMNS of one group by SLABS slabs of two lines, and TEAMS of those lie side by side. The sums then pass
// through shared memory, so that neighbouring threads store neighbouring runs of a pixel.
//
// In a patch, the GROUP_BYTES of a group's pixel fill whole chunks. Only integers leave a gap, whose weights are zero.
// Pixels lie an odd number of chunks apart, and those of a line are sorted by their position modulo the stride. So for
// any tap, 8 neighbouring outputs read 8 different banks. The weights of 8 columns are [taps][chunks][8] chunks.
#include "mma.cuh"
#include "shared.cuh"

using Sum = SumOf<Element>;
constexpr int RUN = RUN_COLUMNS, RUNS = BLOCK_COLUMNS / RUN, OCTETS = WARP_COLUMNS / 8;
constexpr int WARPS_ACROSS = BLOCK_COLUMNS / WARP_COLUMNS, TILE_Y = 2 * SLABS, TILE_X = 8 * TEAMS;
constexpr int GROUPS = ceil_div(BLOCK_COLUMNS, GROUP_COLUMNS), CHUNKS = ceil_div(GROUP_BYTES, CHUNK_BYTES);
constexpr int DEPTH = TAPS_Y * TAPS_X * CHUNKS, PIXEL = GROUPS * CHUNKS | 1;
constexpr int PHASE = ceil_div(SPAN_X, STRIDE_X), PATCH_LINE = PHASE * STRIDE_X * PIXEL;

struct Shared {
    // A load of four matrices may reach past the weights, and into the patch.
    Chunk weights[RUNS][DEPTH][8], patch[SPAN_Y * PATCH_LINE];
    // The two halves of each run. The four more chunks keep them in different banks.
    Chunk sums[2][TILE_Y * TILE_X * (RUNS | 1) + 4];
};

struct Corner {
    int column, picture, y, x;

    DEVICE Corner(const Io& io, u32 item) {
        const int tile = item / SETS, band = io.by_tiles_across.div(tile);
        column = item % SETS * BLOCK_COLUMNS, picture = io.by_tiles_down.div(band);
        y = io.by_tiles_down.mod(band) * TILE_Y, x = io.by_tiles_across.mod(tile) * TILE_X;
    }
};

// The chunks from a patch's start to one of its pixels.
DEVICE constexpr u32 place_of(u32 y, u32 x) { return y * PATCH_LINE + (x % STRIDE_X * PHASE + x / STRIDE_X) * PIXEL; }

// The same to where the first output finds a chunk of the weights' depth.
DEVICE constexpr u32 place_of(u32 chunk) {
    const u32 tap = chunk / CHUNKS;
    return place_of(tap / TAPS_X * DILATION_Y, tap % TAPS_X * DILATION_X) + chunk % CHUNKS;
}

DEVICE void load_weights(const Io& io, Shared& s, int column) {
    ROLLED for (u32 i = threadIdx.x; i < BLOCK_COLUMNS * DEPTH; i += THREADS) {
        copy_chunk(shared_address(s.weights) + i * CHUNK_BYTES, io.weights + column * DEPTH + i, CHUNK_BYTES);
    }
}

DEVICE void copy_piece(char* to, const char* from) {
    if constexpr (PIECE_BYTES == CHUNK_BYTES) copy_chunk(shared_address(to), from, CHUNK_BYTES);
    else if constexpr (__CUDA_ARCH__ < 800) *(uint2*)to = *(const uint2*)from;
    else asm volatile("cp.async.ca.shared.global [%0], [%1], 8;" ::"r"(shared_address(to)), "l"(from) : "memory");
}

// A thread copies one piece of a pixel, down all lines.
DEVICE void load_patch(const Io& io, Shared& s, const Corner& corner) {
    constexpr u32 OF_GROUP = GROUP_BYTES / PIECE_BYTES, PIECES = GROUPS * OF_GROUP;
    const int top = corner.y * STRIDE_Y - io.pad_y, left = corner.x * STRIDE_X - io.pad_x;
    const u32 fill = u8(io.padding()[0]) * 0x01010101u, padding[4] = {fill, fill, fill, fill};
    const auto* first = io.image + (io.offset + i64(corner.picture) * io.picture_stride + i64(top) * io.line_stride);
    ROLLED for (u32 i = threadIdx.x; i < SPAN_X * PIECES; i += THREADS) {
        const u32 x = i / PIECES, piece = i % PIECES;
        const u32 height = left + x < u32(io.input_width) ? io.input_height : 0;
        const char* from = (const char*)(first + i64(left + int(x)) * io.pixel_stride) +
                           (corner.column / GROUP_COLUMNS * GROUP_BYTES + piece * PIECE_BYTES);
        char* to = (char*)(s.patch + place_of(0, x) + piece / OF_GROUP * CHUNKS) + piece % OF_GROUP * PIECE_BYTES;
        EACH(y, SPAN_Y) {
            if (u32(top + y) < height) copy_piece(to, from);
            else write_words<PIECE_BYTES>(to, padding);
            from += i64(io.line_stride) * i64(sizeof(Element)), to += PATCH_LINE * CHUNK_BYTES;
        }
    }
}

DEVICE void multiply(Shared& s) {
    const u32 warp = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0), lane = threadIdx.x % 32;
    const u32 across = warp % WARPS_ACROSS, first_x = warp / WARPS_ACROSS * 8;
    const u32 pixel = lane / 8 % 2 * STRIDE_Y * PATCH_LINE + (first_x + lane % 8) * PIXEL;
    const u32 pixels = shared_address(s.patch + pixel + across * WARP_COLUMNS / GROUP_COLUMNS * CHUNKS);
    const u32 weights = shared_address(s.weights[across * OCTETS][0] + lane);
    Sum acc[SLABS][OCTETS][4] = {};
    u32 a[4], b[OCTETS][4];
    EACH(step, ceil_div(DEPTH, 2)) {
        const bool whole = 2 * step + 1 < DEPTH;
        const u32 first = place_of(2 * step), second = place_of(2 * step + whole);
        if (step % 2 == 0) EACH(j, OCTETS) load_matrices(b[j], weights + (j * DEPTH + 2 * step) * 8 * CHUNK_BYTES);
        const u32 at = pixels + lane / 16 * (second - first) * CHUNK_BYTES;
        EACH(i, SLABS) {
            load_matrices(a, at + (first + 2 * i * STRIDE_Y * PATCH_LINE) * CHUNK_BYTES);
            if (!whole) a[2] = a[3] = 0;
            EACH(j, OCTETS) {
                const u32* own = b[j] + step % 2 * 2;
                Mma<Element, WeightOf<Element>>::add(acc[i][j], a, own[0], whole ? own[1] : 0);
            }
        }
    }
    Sum* const to = (Sum*)(s.sums[lane / 2 % 2] + (first_x + lane / 4) * (RUNS | 1) + across * OCTETS) + lane % 2 * 2;
    EACH(y, TILE_Y) EACH(j, OCTETS) {
        const Sum* two = acc[y / 2][j] + y % 2 * 2;
        save<2>(to + 4 * (y * TILE_X * (RUNS | 1) + j), {{two[0], two[1]}});
    }
}

// A thread keeps to one run of columns.
DEVICE void finish(const Io& io, const Shared& s, const Corner& corner, const Io::store_Weights& weights) {
    constexpr u32 AT_ONCE = THREADS / RUNS;
    const u32 run = threadIdx.x % RUNS, column = corner.column + run * RUN;
    if (threadIdx.x >= AT_ONCE * RUNS) return;
#pragma unroll 2
    for (u32 pixel = threadIdx.x / RUNS; pixel < TILE_Y * TILE_X; pixel += AT_ONCE) {
        const int y = corner.y + pixel / TILE_X, x = corner.x + pixel % TILE_X;
        if (y >= io.height || x >= io.width) continue;
        const auto loads = io.store_loads(corner.picture, y, x, column);
        Sum sums[RUN];
        EACH(half, 2) {
            const auto four = load<4>((const Sum*)&s.sums[half][pixel * (RUNS | 1) + run]);
            EACH(i, 4) sums[4 * half + i] = four[i];
        }
        const auto own = SHARES_WEIGHTS ? weights : io.store_weights(corner.picture, y, x, column);
        io.store_with(corner.picture, y, x, column, sums, own, loads);
    }
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT) grouped(PARAMETERS) {
    release_successor();
    Io io(ARGUMENTS);
    Shared& s = shared_memory<Shared>();
    load_weights(io, s, blockIdx.x % SETS * BLOCK_COLUMNS);
    const u32 items = io.wait() ? io.items : 0;
    if (blockIdx.x < items) load_patch(io, s, Corner(io, blockIdx.x));
    ROLLED for (u32 item = blockIdx.x;; item += gridDim.x) {
        commit_copies();
        if (item >= items) return wait_for_copies<0>();
        const Corner corner(io, item);
        Io::store_Weights weights;
        if (SHARES_WEIGHTS) weights = io.store_weights(0, 0, 0, corner.column + threadIdx.x % RUNS * RUN);
        wait_for_copies<0>();
        __syncthreads();
        multiply(s);
        __syncthreads();
        if (item + gridDim.x < items) {
            const Corner next(io, item + gridDim.x);
            if (next.column != corner.column) load_weights(io, s, next.column);
            load_patch(io, s, next);
        }
        finish(io, s, corner, weights);
    }
}
