// The greatest number that a kernel stores, and the greatest negative of one. Threads send theirs as they end, to one
// of SLOTS places in the counters, by integer atomics: a maximum is the same in any order.
#pragma once

// Keys rise with their numbers, from zero for minus infinity to a NaN.
struct RangeKeys {
    // Each slot has a line of the cache to itself.
    static constexpr int SLOTS = 32, APART = RANGE_BYTES / 4 / SLOTS;
    static constexpr u32 LEAST = ~0xff800000u, SIGN = 1u << 31;

    static DEVICE u32* slot(u32* counters, u32 number) {
        return counters + (COUNTER_BYTES - RANGE_BYTES) / 4 + number % SLOTS * APART;
    }
    static DEVICE u32 of(f32 x) {
        const u32 bits = __float_as_uint(x);
        return (x != x ? ~0u : bits & SIGN ? ~bits : bits | SIGN) - LEAST;
    }
    static DEVICE f32 number(u32 key) {
        key += LEAST;
        return __uint_as_float(key & SIGN ? key ^ SIGN : ~key);
    }
};

template <class T> struct Extremes {
#if __CUDA_ARCH__ >= 800
    // Two numbers to a word.
    static constexpr bool PAIRS = sizeof(T) == 2;
#else
    static constexpr bool PAIRS = false;
#endif
    static constexpr u32 INFINITE = !PAIRS ? 0x7f800000 : same<T, f16> ? 0x7c007c00 : 0x7f807f80;

    u32* counters = nullptr;
    u32 most = INFINITE | (PAIRS ? 0x80008000 : RangeKeys::SIGN), least = INFINITE;

    DEVICE void take_word(u32 word) {
        if constexpr (!PAIRS) {
            most = __float_as_uint(op_max(__uint_as_float(most), __uint_as_float(word)));
            least = __float_as_uint(op_min(__uint_as_float(least), __uint_as_float(word)));
        } else if constexpr (same<T, f16>) {
            asm("max.NaN.f16x2 %0, %0, %2; min.NaN.f16x2 %1, %1, %2;" : "+r"(most), "+r"(least) : "r"(word));
        } else {
            asm("max.NaN.bf16x2 %0, %0, %2; min.NaN.bf16x2 %1, %1, %2;" : "+r"(most), "+r"(least) : "r"(word));
        }
    }

    // The elements that have a bit in `lanes`, which are the first.
    template <int W> DEVICE void take(const Raw<T, W>& x, u32 lanes) {
        UNROLL for (int i = 0; i < W; i += 1 + PAIRS) {
            if (!(lanes >> i & 1)) continue;
            const bool is_whole = i + 1 < W && lanes >> (i + 1) & 1;
            take_word(PAIRS ? __byte_perm(x.words[i / 2], 0, is_whole ? 0x3210 : 0x1010) : __float_as_uint(x[i]));
        }
    }

    // The greater of a word's numbers, each times `sign`.
    static DEVICE u32 key_of(u32 word, f32 sign) {
        if constexpr (PAIRS) return RangeKeys::of(op_max(sign * unpack<T>(word, false), sign * unpack<T>(word, true)));
        else return RangeKeys::of(sign * __uint_as_float(word));
    }

    DEVICE ~Extremes() {
        u32 keys[] = {key_of(most, 1), key_of(least, -1)};
        if ((keys[0] | keys[1]) == 0) return;
#if __CUDA_ARCH__ >= 800
        const u32 present = __activemask();
        EACH(i, 2) keys[i] = __reduce_max_sync(present, keys[i]);
        if (threadIdx.x % 32 != __ffs(present) - 1) return;
#endif
        EACH(i, 2) atomicMax(RangeKeys::slot(counters, blockIdx.x) + i, keys[i]);
    }
};
