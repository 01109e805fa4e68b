// Weights that stay as narrow as their file has them, and are widened on the way to the tensor cores.
//
// Packed weights have RECORD chunks for each step of each RECORD_COLUMNS columns. Unless they are CODED, those are
// lines. Otherwise they are each column's 64 codes of CODE_BITS, and then each column's SCALES factors, which divide
// the step evenly. A factor is an f16 scale, and with OFFSETS an f16 that is added after it. So that small scales keep
// their precision, all factors are divided by one power of two, the gain, which follows the last record. EXACT
// weights become f32 instead: a record has f32 scales, and with OFFSETS then the f16 that each level lacks.
//
// A word of a TABLE's codes has them in order. Any other has the even ones in its low half, and the odd ones in its
// high. Bytes that are not EXACT are dealt to the four words of a quarter in pairs, as the tensor cores deal them to
// lanes.
#pragma once
#include "tiles.cuh"

// The line of a tile that holds a column: see gemm_epilogue.cuh.
DEVICE u32 line_of(u32 column) { return (column & ~30) | (column & 6) << 2 | (column & 24) >> 2; }

// The lines of a column in one step: see gemm_parts.cuh.
#ifndef IN_PARTS
#define IN_PARTS false
#endif
constexpr int LINES_EACH = IN_PARTS ? 2 : 1;

#ifdef CODE_BITS
#define CODED true
enum class Levels { Integers, Table, E4m3, E5m2 };
constexpr int FACTOR_BYTES = 2 + 2 * OFFSETS + 2 * EXACT;
constexpr int RECORD = RECORD_COLUMNS * (8 * CODE_BITS + SCALES * FACTOR_BYTES) / 16;

// Of a word of two f16.
DEVICE u32 subtract_pair(u32 a, u32 b) {
    asm("sub.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    return a;
}
DEVICE u32 fma_pair(u32 a, u32 b, u32 c) {
    asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
    return a;
}
// `a & b | c`, which the compiler makes two instructions of if both are constants.
DEVICE u32 and_or(u32 a, u32 b, u32 c) {
    asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(a) : "r"(b), "r"(c));
    return a;
}

// 16 neighbours along the depth. Quarter `4 * c + i` of a record is quarter `i` of its column `c`.
struct Quarter {
    static constexpr int WORDS = CODE_BITS / 2, PAIRS = 8 / WORDS;
    static constexpr u32 BOTH = 0x10001;
    u32 codes[WORDS], factor, lack = 0;

    Quarter() = default;
    DEVICE Quarter(const Chunk* record, u32 number) {
        read_words<4 * WORDS, false>((const u32*)record + number * WORDS, codes);
        const char* factors = (const char*)(record + 8 * CODE_BITS);
        constexpr int BYTES = EXACT ? 4 : FACTOR_BYTES;
        read_words<BYTES, false>(factors + number / (4 / SCALES) * BYTES, &factor);
        if (EXACT && OFFSETS) lack = ((const u16*)(factors + RECORD_COLUMNS * SCALES * 4))[number / (4 / SCALES)];
    }

    // One of the bytes of the levels of four codes.
    static DEVICE u32 look_up(u32 four, int byte) {
        constexpr u32 table[] = TABLE_BYTES;
        const u32 first = __byte_perm(table[4 * byte], table[4 * byte + 1], four & 0x7777);
        const u32 second = __byte_perm(table[4 * byte + 2], table[4 * byte + 3], four & 0x7777);
        return __byte_perm(first, second, and_or(four >> 1, 0x4444, 0x3210));
    }

    static DEVICE u32 levels(u32 word, int pair) {
        if constexpr (LEVELS == Levels::Integers) {
            // The code becomes the mantissa's bits that count ones, and the middle code is subtracted with the rest.
            const u32 bit = pair * CODE_BITS % 8, exponent = (25 - bit) << 10;
            const u32 placed =
                and_or(word >> pair * CODE_BITS / 8 * 8, ((1 << CODE_BITS) - 1 << bit) * BOTH, exponent * BOTH);
            return subtract_pair(placed, (exponent | 1 << (CODE_BITS - 1 + bit)) * BOTH);
        } else if constexpr (LEVELS == Levels::Table) {
            const u32 four = word >> pair / 2 * 16;
            return __byte_perm(look_up(four, 0), look_up(four, 1), pair % 2 ? 0x7362 : 0x5140);
        } else {
            // Under the exponent of an f16, an E4M3 is 256 times too small, which its scale makes up for.
            const u32 high = word << (1 - pair) * 8;
            return LEVELS == Levels::E5m2 ? high & 0xff00 * BOTH : (high & 0x8000 * BOTH) | (high >> 1 & 0x3f80 * BOTH);
        }
    }

#if EXACT
    // Weights `4 * part` to `4 * part + 3`, given their word of the codes.
    DEVICE Pack<f32, 4> exact(u32 word, int part) const {
        Pack<f32, 4> weights;
        if constexpr (LEVELS == Levels::Table) {
            const u32 four = word >> part % 2 * 16;
            EACH(i, 4) {
                const u32 pick = i < 2 ? 0x5140 : 0x7362, low = __byte_perm(look_up(four, 0), look_up(four, 1), pick);
                const u32 high = __byte_perm(look_up(four, 2), look_up(four, 3), pick);
                weights[i] = __uint_as_float(__byte_perm(low, high, i % 2 ? 0x7632 : 0x5410)) * __uint_as_float(factor);
            }
            return weights;
        }
        EACH(i, 2) {
            u32 pair = levels(word, 2 * part % PAIRS + i);
            if (OFFSETS) pair = fma_pair(pair, 0x3c00 * BOTH, lack * BOTH);
            EACH(h, 2) weights[2 * i + h] = unpack<f16>(pair, h) * __uint_as_float(factor);
        }
        return weights;
    }
};

// The weights of a column from depth `k` on, a multiple of four. Unless APART is zero, the COLUMNS are paired as
// gate.rs has it.
template <u32 COLUMNS, u32 APART> DEVICE Pack<f32, 4> exact_weights(const Chunk* weights, u32 column, u32 k) {
    if constexpr (APART > 0) {
        const u32 pair = column / (2 * APART) * APART + column % APART;
        column = (pair / 4 * 2 + column / APART % 2) * 4 + pair % 4;
    }
    constexpr u32 STRIDE = ceil_div(COLUMNS, PERMUTED_COLUMNS) * (PERMUTED_COLUMNS / RECORD_COLUMNS) * RECORD;
    const Chunk* record = weights + u64(k / 64) * STRIDE + column / RECORD_COLUMNS * RECORD;
    const u32 number = column % RECORD_COLUMNS * 4 + k % 64 / 16, part = k % 16 / 4;
    return Quarter(record, number)
        .exact(((const u32*)record)[number * Quarter::WORDS + 2 * part / Quarter::PAIRS], part);
}
#else
    DEVICE void widen(u32 (&pairs)[8]) const {
        const u32 scale = __byte_perm(factor, 0, 0x1010), offset = OFFSETS ? __byte_perm(factor, 0, 0x3232) : 0;
        EACH(i, 8) {
            const u32 own = CODE_BITS == 8 ? levels(codes[i % WORDS], i / WORDS) : levels(codes[i / PAIRS], i % PAIRS);
            const u32 pair = fma_pair(own, scale, offset);
            pairs[i] = same<Element, f16> ? pair : pack2<Element>(unpack<f16>(pair, false), unpack<f16>(pair, true));
        }
    }
};

// Makes a tile of COLUMNS lines from their records, as `warp` of TEAM. All loads of a turn come before its first store,
// which would hold them back.
template <u32 COLUMNS, u32 TEAM> DEVICE void widen_tile(const Chunk* records, Chunk* tile, u32 warp) {
    constexpr u32 RECORDS = COLUMNS / RECORD_COLUMNS, TOGETHER = RECORDS > TEAM ? 2 : 1;
    const u32 lane = threadIdx.x % 32, own = swizzled(line_of(lane / 4), lane % 4 * 2);
    UNROLL for (u32 first = 0; first < RECORDS; first += TOGETHER * TEAM) {
        const auto number = [&](int i) { return first + i / 2 * TEAM + warp; };
        const auto exists = [&](int i) { return first + (i / 2 + 1) * TEAM <= RECORDS || number(i) < RECORDS; };
        Quarter quarters[2 * TOGETHER];
        EACH(i, 2 * TOGETHER) quarters[i] = {records + (exists(i) ? number(i) : 0) * RECORD, i % 2 * 32 + lane};
        EACH(i, 2 * TOGETHER) {
            if (!exists(i)) break;
            // Eight columns further is two lines further, which flips the same bits of the line and of the chunk.
            const u32 lines = number(i) % 2 * 4 + i % 2 * 2, at = own ^ lines * (LINE + 1);
            u32 pairs[8];
            quarters[i].widen(pairs);
            EACH(h, 2) write_words<16>(tile + number(i) / 2 * PERMUTED_COLUMNS * LINE + (at ^ h), pairs + 4 * h);
        }
    }
}

// The same for four warps, which each take eight columns of every group. `before` comes ahead of the first store.
template <int GROUPS, class Before>
DEVICE void widen_groups(const Chunk* records, Chunk* tile, u32 warp, Before before) {
    constexpr int TOGETHER = lesser(GROUPS, 24 / (Quarter::WORDS + 1));
    const u32 lane = threadIdx.x % 32, at = swizzled(line_of(lane / 4), lane % 4 * 2) ^ 2 * warp * (LINE + 1);
    UNROLL for (int first = 0; first < GROUPS; first += TOGETHER) {
        Quarter quarters[TOGETHER];
        EACH(i, lesser(TOGETHER, GROUPS - first)) {
            quarters[i] = {records + (2 * (first + i) + warp / 2) * RECORD, warp % 2 * 32 + lane};
        }
        if (first == 0) before();
        EACH(i, lesser(TOGETHER, GROUPS - first)) {
            u32 pairs[8];
            quarters[i].widen(pairs);
            EACH(h, 2) write_words<16>(tile + (first + i) * PERMUTED_COLUMNS * LINE + (at ^ h), pairs + 4 * h);
        }
    }
}
#endif
#else
#define CODED false
#define EXACT false
constexpr int RECORD = RECORD_COLUMNS * LINES_EACH * LINE;
#endif

// The chunks of one step of so many columns, a multiple of RECORD_COLUMNS.
DEVICE constexpr u32 chunks_of(u32 columns) { return columns / RECORD_COLUMNS * RECORD; }

// The last step of a matrix of integers may fill only one in SHARERS of its lines' chunks. That many groups of columns
// then lie in each other's gaps, each starting so many lines later that the swizzle keeps them apart. What a tile gets
// of the others is multiplied by zeros. This gives the chunks by which a group has moved.
template <int SHARERS> DEVICE int tail_shift(u32 group) {
    constexpr int WHOLE = chunks_of(PERMUTED_COLUMNS), LATER = 8 / SHARERS * LINE;
    return int(group / SHARERS - group) * WHOLE + int(group % SHARERS) * LATER;
}

// What the sums are still to be multiplied by.
DEVICE f32 gain_of(const Chunk* weights, u32 steps, u32 columns) {
    const u32 padded = ceil_div(columns, PERMUTED_COLUMNS) * PERMUTED_COLUMNS;
    return CODED && !EXACT ? __ldg((const f32*)(weights + u64(steps) * chunks_of(padded))) : 1.f;
}
