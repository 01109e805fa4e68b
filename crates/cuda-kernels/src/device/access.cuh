// Loads and stores of W consecutive elements, in pieces of up to 16 bytes, with widening and narrowing.
#pragma once

template <class T> struct ComputedOf { typedef T type; };
template <> struct ComputedOf<f16> { typedef f32 type; };
template <> struct ComputedOf<bf16> { typedef f32 type; };
template <> struct ComputedOf<flag> { typedef bool type; };
template <class T> using Computed = typename ComputedOf<T>::type;

// W computed values. It reads as its first where one value is wanted.
template <class T, int W> struct Pack {
    T v[W];
    DEVICE T& operator[](int i) { return v[i]; }
    DEVICE const T& operator[](int i) const { return v[i]; }
    DEVICE operator T() const { return v[0]; }
};

// Element `i` of a pack or an array. One number stands for all.
template <class T> DEVICE T lane_of(const T& x, int) { return x; }
template <class T, int W> DEVICE T lane_of(const Pack<T, W>& x, int i) { return x.v[i]; }
template <class T, int W> DEVICE T lane_of(const T (&x)[W], int i) { return x[i]; }
template <class T> DEVICE T lane_of(T* const& x, int i) { return x[i]; }

// Half `high` of a word of two 16-bit floats.
template <class T> DEVICE f32 unpack(u32 word, bool high) {
    static_assert(same<T, f16> || same<T, bf16>);
    if constexpr (same<T, bf16>) return __uint_as_float(high ? word & 0xffff0000u : word << 16);
    f32 x;
    if (high) asm("{ .reg .b16 l, h; mov.b32 {l, h}, %1; cvt.f32.f16 %0, h; }" : "=f"(x) : "r"(word));
    else asm("{ .reg .b16 l, h; mov.b32 {l, h}, %1; cvt.f32.f16 %0, l; }" : "=f"(x) : "r"(word));
    return x;
}

// Two floats as a word of two 16-bit ones.
template <class T> DEVICE u32 pack2(f32 low, f32 high) {
    static_assert(same<T, f16> || same<T, bf16>);
    u32 word;
#if __CUDA_ARCH__ < 800
    if constexpr (same<T, bf16>) {
        const auto round = [](f32 x) {
            const u32 bits = __float_as_uint(x);
            return x != x ? 0x7fffu : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
        };
        word = round(high) << 16 | round(low);
    } else {
        asm("{ .reg .b16 l, h; cvt.rn.f16.f32 h, %1; cvt.rn.f16.f32 l, %2; mov.b32 %0, {l, h}; }"
            : "=r"(word) : "f"(high), "f"(low));
    }
#else
    if constexpr (same<T, bf16>) asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
    else asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
#endif
    return word;
}

// W elements as they lie in memory. Nothing waits for a load until `[]` reads one.
template <class T, int W> struct Raw {
    static constexpr int SIZE = sizeof(T), BYTES = SIZE * W, WORDS = (BYTES + 3) / 4;
    u32 words[WORDS];

    DEVICE Computed<T> operator[](int i) const {
        const u32 word = words[i * SIZE / 4];
        if constexpr (same<T, f16> || same<T, bf16>) return unpack<T>(word, i & 1);
        else if constexpr (same<T, flag>) return (word >> i % 4 * 8 & 255) != 0;
        else if constexpr (same<T, f32>) return __uint_as_float(word);
        else if constexpr (same<T, f64>) return __hiloint2double(words[2 * i + 1], word);
        else if constexpr (SIZE == 8) return T(u64(words[2 * i + 1]) << 32 | word);
        else return T(word >> i * SIZE % 4 * 8);
    }

    // An 8-bit integer as a float, by way of the mantissa of 2^23: the conversion of a byte takes the slow unit.
    DEVICE f32 widened(int i) const {
        static_assert(SIZE == 1);
        constexpr u32 RAISED = same<T, i8> ? 0x80 : 0;
        const u32 bits = __byte_perm(words[i / 4] ^ RAISED * 0x01010101, 0x4b000000, 0x7440 + i % 4);
        return __uint_as_float(bits) - (8388608.f + RAISED);
    }

    // Has the words computed here, and not under the condition of a later use.
    DEVICE void keep() {
        EACH(i, WORDS) asm volatile("" : "+r"(words[i]));
    }
};

template <class T, int W> DEVICE Raw<T, W> narrow(const Pack<Computed<T>, W>& x) {
    constexpr int SIZE = sizeof(T);
    Raw<T, W> raw = {};
    EACH(i, W) {
        if constexpr (same<T, f16> || same<T, bf16>) {
            if (i % 2 == 0) raw.words[i / 2] = pack2<T>(x[i], x[i + 1 < W ? i + 1 : i]);
        } else if constexpr (same<T, f32>) {
            raw.words[i] = __float_as_uint(x[i]);
        } else if constexpr (SIZE == 8) {
            const u64 bits = same<T, f64> ? u64(__double_as_longlong(x[i])) : u64(x[i]);
            raw.words[2 * i] = u32(bits), raw.words[2 * i + 1] = u32(bits >> 32);
        } else {
            raw.words[i * SIZE / 4] |= (u32(x[i]) & ~0u >> (32 - 8 * SIZE)) << i * SIZE % 4 * 8;
        }
    }
    return raw;
}

// How a load is cached: as usual, as one of memory that no kernel writes, or to be evicted first.
constexpr int CACHED_AS_USUAL = 0, CACHED_AS_CONSTANT = 1, EVICTED_FIRST = 2;

template <int CACHED, class T> DEVICE T read_as(const void* at) {
    if constexpr (CACHED == CACHED_AS_CONSTANT) return __ldg((const T*)at);
    else if constexpr (CACHED == EVICTED_FIRST) return __ldcs((const T*)at);
    else return *(const T*)at;
}

template <int BYTES, int CACHED> DEVICE void read_words(const void* at, u32* words) {
    if constexpr (BYTES >= 16) {
        EACH(i, BYTES / 16) {
            const uint4 x = read_as<CACHED, uint4>((const uint4*)at + i);
            words[4 * i] = x.x, words[4 * i + 1] = x.y, words[4 * i + 2] = x.z, words[4 * i + 3] = x.w;
        }
    } else if constexpr (BYTES == 8) {
        const uint2 x = read_as<CACHED, uint2>(at);
        words[0] = x.x, words[1] = x.y;
    } else if constexpr (BYTES == 4) words[0] = read_as<CACHED, u32>(at);
    else if constexpr (BYTES == 2) words[0] = read_as<CACHED, u16>(at);
    else words[0] = read_as<CACHED, u8>(at);
}

template <int BYTES> DEVICE void write_words(void* at, const u32* words) {
    if constexpr (BYTES >= 16) {
        EACH(i, BYTES / 16) ((uint4*)at)[i] = {words[4 * i], words[4 * i + 1], words[4 * i + 2], words[4 * i + 3]};
    } else if constexpr (BYTES == 8) *(uint2*)at = {words[0], words[1]};
    else if constexpr (BYTES == 4) *(u32*)at = words[0];
    else if constexpr (BYTES == 2) *(u16*)at = words[0];
    else *(u8*)at = words[0];
}

// A bit for each of the first `count` of W elements.
template <int W, class I> DEVICE u32 first_lanes(I count) { return count >= W ? ALL_LANES : (1u << count) - 1; }

// Whether the elements can move as a whole. ALIGNED says that the address is known to allow it.
template <int W, bool ALIGNED, class T> DEVICE bool is_whole(const T* at, u32 lanes) {
    constexpr u32 EVERY = (1u << W) - 1, PIECE = lesser<u32>(W * sizeof(T), 16);
    return (lanes & EVERY) == EVERY && (ALIGNED || W == 1 || (u32(u64(at)) & (PIECE - 1)) == 0);
}

// Reads the elements that have a bit in `lanes`; the others are zero.
template <int W, bool ALIGNED = true, int CACHED = CACHED_AS_USUAL, class T>
DEVICE Raw<T, W> load(const T* at, u32 lanes = ALL_LANES) {
    constexpr int SIZE = sizeof(T);
    Raw<T, W> raw = {};
    if (is_whole<W, ALIGNED>(at, lanes)) {
        read_words<SIZE * W, CACHED>(at, raw.words);
    } else if constexpr (W > 1) {
        EACH(i, W) {
            u32 one[2] = {};
            if (lanes >> i & 1) read_words<SIZE, CACHED>(at + i, one);
            raw.words[i * SIZE / 4] |= one[0] << i * SIZE % 4 * 8;
            if constexpr (SIZE == 8) raw.words[2 * i + 1] = one[1];
        }
    }
    return raw;
}

// Writes element `i`.
template <class T, int W> DEVICE void put_raw(T* at, const Raw<T, W>& raw, int i) {
    constexpr int SIZE = sizeof(T);
    const u32 one[2] = {raw.words[i * SIZE / 4] >> i * SIZE % 4 * 8, raw.words[((i + 1) * SIZE - 1) / 4]};
    write_words<SIZE>(at, one);
}

template <int W, bool ALIGNED = true, class T> DEVICE void save_raw(T* at, const Raw<T, W>& raw, u32 lanes) {
    constexpr int SIZE = sizeof(T);
    if (is_whole<W, ALIGNED>(at, lanes)) {
        write_words<SIZE * W>(at, raw.words);
    } else if constexpr (W > 1) {
        EACH(i, W) if (lanes >> i & 1) put_raw(at + i, raw, i);
    }
}

template <int W, bool ALIGNED = true, class T>
DEVICE void save(T* at, const Pack<Computed<T>, W>& values, u32 lanes = ALL_LANES) {
    save_raw<W, ALIGNED>(at, narrow<T, W>(values), lanes);
}

template <class T> DEVICE Computed<T> get(const T* at) { return load<1>(at)[0]; }
template <class T> DEVICE void put(T* at, Computed<T> value) { save<1>(at, {{value}}); }
