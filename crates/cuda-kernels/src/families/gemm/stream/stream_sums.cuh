// A warp's sums for a tile of gemm_stream.cu. `add` takes one step: its slot's weights, and its lines of A.
#pragma once
#include "mma.cuh"
#include "stream_source.cuh"
#include "team.cuh"

using Sum = SumOf<Element>;
// The four more spread a warp's writes over all banks.
using Parts = Sum[ROWS][RECORD_COLUMNS + 4];

#if IN_PLACE
struct Sums {
    f32 own[ROWS][4] = {};

    DEVICE void add(const Chunk* record, const Chunk* lines) {
        Raw<f32, 4> w[4];
        EACH(i, 4) w[i] = load<4>((const f32*)(record + 32 * i + threadIdx.x % 32));
        EACH(row, ROWS) {
            const auto x = load<4>((const f32*)(lines + swizzled(row, Source::chunk())));
            EACH(k, 4) EACH(i, 4) own[row][i] = fmaf(x[k], ALONG_DEPTH ? w[i][k] : w[k][i], own[row][i]);
        }
    }

    DEVICE void write(Parts& to) const {
        EACH(row, ROWS) EACH(i, 4) {
            const f32 sum = team_reduce<8, ALONG_DEPTH ? 1 : 4>(own[row][i], Add());
            if (Source::chunk() == 0) to[row][4 * Source::quad() + i] = sum;
        }
    }
};
#elif STEP_LINES == 2
// For EXACT codes. A lane has a quarter of two columns.
struct Sums {
    f32 own[ROWS][2] = {};

    DEVICE void add(const Chunk* record, const Chunk* lines) {
        const u32 lane = threadIdx.x % 32;
        const Quarter both[2] = {{record, lane}, {record, 32 + lane}};
        EACH(part, 4) {
            Pack<f32, 4> w[2];
            EACH(i, 2) w[i] = both[i].exact(both[i].codes[2 * part / Quarter::PAIRS], part);
            EACH(row, ROWS) {
                const Chunk* chunk = lines + lane % 4 / 2 * ROWS * LINE + swizzled(row, lane % 2 * 4 + part);
                const auto x = load<4>((const f32*)chunk);
                EACH(k, 4) EACH(i, 2) own[row][i] = fmaf(x[k], w[i][k], own[row][i]);
            }
        }
    }

    DEVICE void write(Parts& to) const {
        EACH(row, ROWS) EACH(i, 2) {
            const f32 sum = team_reduce<4>(own[row][i], Add());
            if (threadIdx.x % 4 == 0) to[row][8 * i + threadIdx.x % 32 / 4] = sum;
        }
    }
};
#else
// The weights are the left operand of mma.sync, and eight rows of A the right one.
struct Sums {
    static constexpr int OCTETS = ceil_div(ROWS, 8);
    // Two sets, so that an instruction need not wait for the one before.
    Sum own[2][OCTETS][4] = {};

    // A lane multiplies a quarter of each line, which is the same along the depth in both operands.
    static DEVICE void read(const Chunk* tile, u32 line, u32 (&to)[8]) {
        EACH(i, 2) read_words<16, false>(tile + swizzled(line, threadIdx.x % 4 * 2 + i), to + 4 * i);
    }

    DEVICE void add(const Chunk* record, const Chunk* lines) {
        const u32 lane = threadIdx.x % 32;
        u32 w[2][8], x[8];
#if CODED
        EACH(i, 2) Quarter(record, 32 * i + lane).widen(w[i]);
#else
        EACH(i, 2) read(record, 8 * i + lane / 4, w[i]);
#endif
        EACH(octet, OCTETS) {
            read(lines, (8 * octet + lane / 4) % ROWS, x);
            UNROLL for (int i = 0; i < 8; i += 2) {
                const u32 left[4] = {w[0][i], w[1][i], w[0][i + 1], w[1][i + 1]};
                Mma<WeightOf<Element>, Element>::add(own[i / 2 % 2][octet], left, x[i], x[i + 1]);
            }
        }
    }

    DEVICE void write(Parts& to) const {
        EACH(octet, OCTETS) EACH(i, 4) {
            const u32 row = 8 * octet + threadIdx.x % 4 * 2 + i % 2;
            if (row < ROWS) to[row][threadIdx.x % 32 / 4 + i / 2 * 8] = own[0][octet][i] + own[1][octet][i];
        }
    }
};
#endif
