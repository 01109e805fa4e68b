// Products with 8-bit weights or 4-bit integer ones, turned so that the weights are the first matrix of wgmma. That may
// come from registers, so they are widened there and never cross shared memory as floats.
//
// Each warp takes one group of the tile's columns, as two slabs of 16 lines, times all TILE_M rows. Its sums are turned
// back for the epilogue.
#pragma once
#include "gemm_epilogue.cuh"
#include "pipeline.cuh"

struct Turned {
    static_assert((CODE_BITS == 8 || CODE_BITS == 4 && LEVELS == Levels::Integers) && TILE_N == 8 * GROUP);
    static constexpr int LAYERS = LINE / 2, BLOCKS = TILE_M / 16;
    static constexpr u32 BOTH = Quarter::BOTH;
    typedef Raw<u16, SCALES * FACTOR_BYTES / 2> Factors;

    f32 sums[2][TILE_M / 2];

    // The words of one column and step that have the lane's codes.
    typedef u32 Codes[CODE_BITS == 8 ? LAYERS : 2 * LAYERS];

    static DEVICE void read(const Chunk* column, Codes& to) {
        if constexpr (CODE_BITS == 8) EACH(layer, LAYERS) to[layer] = ((const u32*)(column + layer))[threadIdx.x % 4];
        else read_words<sizeof(Codes), false>(column, to);
    }

    // The lane's pair in one half of a layer of 16 along the depth.
    static DEVICE u32 widened(const Codes& codes, const Factors& factors, int layer, int half) {
        const int at = layer * SCALES / LAYERS * FACTOR_BYTES / 2;
        const u32 factor = factors.words[at / 2], scale = __byte_perm(factor, 0, at % 2 ? 0x3232 : 0x1010);
        u32 levels;
        if constexpr (CODE_BITS == 8) levels = Quarter::levels(codes[layer], half);
        else levels = Quarter::levels(codes[2 * layer + half] >> threadIdx.x % 4 * CODE_BITS, 0);
        const u32 pair = fma_pair(levels, scale, OFFSETS ? __byte_perm(factor, 0, 0x3232) : 0);
        return same<Element, f16> ? pair : pack2<Element>(unpack<f16>(pair, false), unpack<f16>(pair, true));
    }

    // A layer is widened while the one before it runs. With more in flight, or an earlier release, ptxas runs them one
    // at a time.
    template <class Stage, int LENGTH>
    DEVICE void multiply(Ring<LENGTH, 1>& ring, const Stage (&stages)[LENGTH], Cursor<LENGTH>& at, int steps,
                         int warp) {
        // Line `8 * j + lane / 4` holds the column `2 * j` past this one: see gemm_epilogue.cuh.
        const u32 lane = threadIdx.x % 32, first = warp * GROUP + lane / 8 * 8 + lane / 4 % 2;
        u32 previous = 0;
        ROLLED for (int step = 0; step < steps; ++step, previous = at.stage, at.advance()) {
            ring.await(at);
            const Chunk* record = stages[at.stage].b[0] + first / RECORD_COLUMNS * RECORD;
            const Descriptor rows = descriptor(shared_address(stages[at.stage].a));
            Factors factors[4];
            Codes codes[4];
            EACH(j, 4) {
                const u32 column = first % RECORD_COLUMNS + 2 * j;
                const char* own = (const char*)(record + 8 * CODE_BITS) + column * Factors::BYTES;
                read_words<Factors::BYTES, false>(own, factors[j].words);
                read(record + CODE_BITS / 2 * column, codes[j]);
            }
            EACH(layer, LAYERS) {
                u32 weights[2][4];
                EACH(j, 4) EACH(h, 2) weights[j / 2][j % 2 + 2 * h] = widened(codes[j], factors[j], layer, h);
                pin(weights);
                wgmma_fence();
                EACH(slab, 2) Io::wgmma(sums[slab], weights[slab], rows + 2 * layer, step + layer > 0);
                wgmma_commit();
                wgmma_wait<1>();
                if (layer == 1 && step > 0) ring.release(previous);
            }
        }
        wgmma_wait<0>();
        ring.release(previous);
        EACH(slab, 2) pin(sums[slab]);
    }

    // Those of 16 rows, as a slab takes them. Each 8 by 8 is turned in two exchanges between lanes.
    DEVICE void turn_back(int block, f32 (&to)[16]) const {
        const u32 lane = threadIdx.x % 32, odd = lane / 4 % 2, from = (lane % 4 * 2 + odd) * 4 + lane / 8;
        EACH(j, 4) EACH(half, 2) {
            const int at = 8 * block + 4 * half + j % 2 * 2;
            const f32 low = sums[j / 2][at], high = sums[j / 2][at + 1];
            const f32 first = __shfl_sync(ALL_LANES, odd ? high : low, from);
            const f32 second = __shfl_sync(ALL_LANES, odd ? low : high, from ^ 4);
            to[4 * j + 2 * half] = odd ? second : first, to[4 * j + 2 * half + 1] = odd ? first : second;
        }
    }

    // `slab` has been moved to the warp's columns.
    DEVICE void finish(const Io& io, const Slab<1>& slab, int first_row) const {
        Slab<1> slabs[BLOCKS];
        EACH(block, BLOCKS + GROUPS_AHEAD) {
            if (block < BLOCKS) {
                slabs[block] = slab;
                slabs[block].move_down(io, first_row + 16 * block);
                slabs[block].fetch_ahead(io);
            }
            const int own = block - greater(GROUPS_AHEAD - 1, 0);
            if (own < 0 || own >= BLOCKS) continue;
            f32 acc[16];
            turn_back(own, acc);
            slabs[own].finish(io, acc);
        }
    }
};
