// The tiles of queries, keys and values in shared memory.
#pragma once
#include "tiles.cuh"
#if WGMMA
#include "hopper.cuh"
#endif

// HEIGHT rows of WIDTH elements in shared memory, which COPIERS threads fill. With PADDED, zeros follow each row up
// to a multiple of 16 elements.
template <int HEIGHT, int WIDTH, int COPIERS, bool PADDED> struct Tile {
    static constexpr int CHUNKS = PADDED ? (WIDTH + 15) / 16 * 2 : WIDTH / 8, PANELS = (CHUNKS + LINE - 1) / LINE;
    static constexpr int PITCH = (WIDTH + 15) / 16 * 2 + 1, BYTES = 16 * HEIGHT * (WGMMA ? PANELS * LINE : PITCH);

    // For wgmma, swizzled panels of 64 columns. Otherwise rows of an odd number of chunks, which is denser.
    static DEVICE u32 offset(u32 row, u32 chunk) {
        return 16 * (WGMMA ? chunk / LINE * LINE * HEIGHT + swizzled(row, chunk % LINE) : row * PITCH + chunk);
    }

#if WGMMA
    // From a row that is a multiple of 8.
    static DEVICE int chunks_to(int row, int chunk) { return (chunk / LINE * HEIGHT + row) * LINE + chunk % LINE; }
    static DEVICE Descriptor at(u32 tile, int row, int chunk) {
        return descriptor(tile, 16 * HEIGHT * LINE) + chunks_to(row, chunk);
    }

    // What `copy` does, by TMA. `first` and `pitch` count chunks, from the start of the map's value.
    static DEVICE void load(void* to, const TensorMap& map, u32 first, u32 pitch, i32 rows, Barrier& full) {
        full.arrive_expecting(BYTES);
        EACH(i, PANELS) load_rows<HEIGHT>((Chunk*)to + i * HEIGHT * LINE, map, first, pitch, rows, 64 * i, full);
    }
#endif

    // Copies the first `rows` rows and zeroes the others: a weight of zero would not cancel a NaN there.
    template <class Stride> static DEVICE void copy(u32 to, const Element* from, Stride stride, i32 rows) {
        constexpr int ACROSS = CHUNKS <= 2 ? 2 : CHUNKS <= 4 ? 4 : LINE, DOWN = COPIERS / ACROSS;
        const int row = threadIdx.x % COPIERS / ACROSS, chunk = threadIdx.x % ACROSS;
        from += i64(row) * stride + 8 * chunk;
        EACH(across, PANELS) {
            const int c = chunk + across * ACROSS;
            const i32 left = 8 * (across + 1) * ACROSS <= WIDTH || 8 * c < WIDTH ? rows - row : 0;
            if ((across + 1) * ACROSS > CHUNKS && c >= CHUNKS) break;
            EACH(down, (HEIGHT + DOWN - 1) / DOWN) {
                if ((down + 1) * DOWN > HEIGHT && row + down * DOWN >= HEIGHT) break;
                const u32 at = to + offset(row, chunk) + offset(down * DOWN, across * ACROSS);
                copy_chunk(at, from + i64(down * DOWN) * stride + 8 * across * ACROSS, down * DOWN < left ? 16 : 0);
            }
        }
    }
};
