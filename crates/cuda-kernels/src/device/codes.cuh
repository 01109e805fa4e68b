// Floats to their bits and back, as `unstall_ir::Minifloat` defines it for those narrower than f32.
#pragma once

template <class Unsigned, class Float> struct BareFloat {
    template <class To, class From> static DEVICE To same_bits(From x) {
        To y;
        memcpy(&y, &x, sizeof y);
        return y;
    }
    static DEVICE Float decode(Unsigned bits) { return same_bits<Float>(bits); }
    static DEVICE Unsigned encode(Float x) { return same_bits<Unsigned>(x); }
};

enum class Specials { None, Nan, NanForNegativeZero, InfinityThenNans };

template <u32 BITS, u32 MANTISSA, u32 BIAS, u32 LARGEST, Specials SPECIALS> struct Minifloat {
    static constexpr u32 SIGN = 1 << (BITS - 1), DROPPED = 23 - MANTISSA, REBIAS = (127 - BIAS) << 23;
    // The subnormal numbers in 1.
    static constexpr f32 STEPS = 1 << (BIAS + MANTISSA - 1);
    static constexpr bool UNSIGNED_ZERO = SPECIALS == Specials::NanForNegativeZero;
    static constexpr bool INFINITE = SPECIALS == Specials::InfinityThenNans;

    static DEVICE f32 decode(u32 code) {
        const u32 size = code & (SIGN - 1);
        u32 wide = size >> MANTISSA == 0 ? __float_as_uint(f32(size) * (1 / STEPS)) : (size << DROPPED) + REBIAS;
        if (size > LARGEST || (UNSIGNED_ZERO && code == SIGN)) wide = 0x7fc00000u;
        if (INFINITE && size == LARGEST + 1) wide = 0x7f800000u;
        return __uint_as_float(wide | (code & SIGN) << (32 - BITS));
    }

    static DEVICE u32 encode(f32 x) {
        const u32 wide = __float_as_uint(x) & 0x7fffffffu, own = wide - REBIAS,
                  sign = __float_as_uint(x) >> 31 << (BITS - 1);
        const u32 size = wide < REBIAS + (1 << 23) ? __float2uint_rn(fabsf(x) * STEPS)
                                                   : (own + (1 << (DROPPED - 1)) - 1 + (own >> DROPPED & 1)) >> DROPPED;
        if (size <= LARGEST) return UNSIGNED_ZERO && size == 0 ? 0 : size | sign;
        if (UNSIGNED_ZERO) return SIGN;
        if (SPECIALS == Specials::None) return x != x ? SIGN : LARGEST | sign;
        return (LARGEST + 1 + (INFINITE && x != x ? 1 << (MANTISSA - 1) : 0)) | sign;
    }
};

// `rint(x) + zero` for an integer `zero`, without the slow unit that converts. Beyond 2^22 it is only nearly that.
DEVICE f32 rounded_plus(f32 x, f32 zero) { return __fadd_rn(__fadd_rn(x, 12582912.f), zero - 12582912.f); }

// Within the range of an 8-bit integer. A NaN stays.
template <class T> DEVICE f32 clamped(f32 x) {
    return op_min(op_max(x, same<T, u8> ? 0.f : -128.f), same<T, u8> ? 255.f : 127.f);
}

// The code of a float that is first clamped to the type's range. An integer is the NEAREST one, or else the next
// towards zero, and that of a NaN is zero.
template <class T, bool NEAREST> DEVICE auto saturated(f32 x) {
    if constexpr (same<T, f8e4m3fn>) {
#if __CUDA_ARCH__ >= 890
        u16 codes;
        asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(codes) : "f"(0.f), "f"(x));
        return u8(codes);
#else
        return u8(Minifloat<8, 3, 7, 0x7e, Specials::Nan>::encode(op_min(op_max(x, -448.f), 448.f)));
#endif
    } else {
        // With the number on both sides, these two become one instruction that spares the slow unit which converts.
        i32 code = NEAREST ? __float2int_rn(x) : __float2int_rz(x);
        if constexpr (same<T, u8>) asm("cvt.pack.sat.u8.s32.b32 %0, %0, %0, 0;" : "+r"(code));
        else asm("cvt.pack.sat.s8.s32.b32 %0, %0, %0, 0;" : "+r"(code));
        return T(code);
    }
}

// The same for a pack, as it is stored. One instruction makes two codes.
template <class T, bool NEAREST, int W> DEVICE auto saturated_pack(const Pack<f32, W>& x) {
    static_assert(W % 4 == 0);
    Raw<decltype(saturated<T, NEAREST>(0.f)), W> raw;
    EACH(i, W / 4) {
        u32 word = 0;
        if constexpr (same<T, f8e4m3fn>) {
#if __CUDA_ARCH__ >= 890
            asm("{ .reg .b16 l, h; cvt.rn.satfinite.e4m3x2.f32 l, %2, %1; cvt.rn.satfinite.e4m3x2.f32 h, %4, %3;"
                "mov.b32 %0, {l, h}; }"
                : "=r"(word) : "f"(x[4 * i]), "f"(x[4 * i + 1]), "f"(x[4 * i + 2]), "f"(x[4 * i + 3]));
#else
            EACH(j, 4) word |= u32(saturated<T, NEAREST>(x[4 * i + j])) << 8 * j;
#endif
        } else {
            const auto whole = [&](int j) { return NEAREST ? __float2int_rn(x[j]) : __float2int_rz(x[j]); };
            UNROLL for (int j = 4 * i + 2; j >= 4 * i; j -= 2) {
                const i32 low = whole(j), high = whole(j + 1);
                if constexpr (same<T, u8>)
                    asm("cvt.pack.sat.u8.s32.b32 %0, %1, %2, %0;" : "+r"(word) : "r"(high), "r"(low));
                else asm("cvt.pack.sat.s8.s32.b32 %0, %1, %2, %0;" : "+r"(word) : "r"(high), "r"(low));
            }
        }
        raw.words[i] = word;
    }
    return raw;
}

// Has a warp bring a table of 256 bytes into the nearest cache. The result is for `look_up`.
DEVICE u32 touch(const void* table) { return ((const u32*)table)[threadIdx.x % 8 * 8]; }

// An entry of such a table. It starts at a multiple of 256, so the byte is the address's lowest. What was `touched`
// goes there first, only so that the compiler keeps its load.
template <class T> DEVICE T look_up(const T* table, u32 touched, u8 byte) {
    u32 low = u32(u64(table));
    asm("prmt.b32 %0, %0, %1, 0x3214;" : "+r"(low) : "r"(touched));
    u64 at;
    asm("{ .reg .b32 l; prmt.b32 l, %1, %3, 0x3214; mov.b64 %0, {l, %2}; }"
        : "=l"(at) : "r"(low), "r"(u32(u64(table) >> 32)), "r"(u32(byte)));
    return T(__ldg((const u8*)at));
}
