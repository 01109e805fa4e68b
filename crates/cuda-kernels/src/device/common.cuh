// What every kernel needs: types, the size table, the launch chain, failure and division. Uses no toolkit header.
#pragma once
// Generated code may leave variables unused.
#pragma nv_diag_suppress 177, 550
// A condition on a macro that the host did not define is an error, and not zero.
#pragma nv_diag_error 193
#include "abi.cuh"

typedef unsigned char u8;
typedef signed char i8;
typedef unsigned short u16;
typedef short i16;
typedef unsigned int u32;
typedef int i32;
typedef unsigned long long u64;
typedef long long i64;
typedef float f32;
typedef double f64;
// Types that values are stored in, and that nothing computes in.
struct f16 { u16 bits; };
struct bf16 { u16 bits; };
struct f8e4m3fn { u8 bits; };
struct flag { u8 byte; };

#define DEVICE __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define ROLLED _Pragma("unroll 1")
#define EACH(i, count) UNROLL for (int i = 0; i < (count); ++i)
#define ALL_LANES 0xffffffffu

template <class A, class B> constexpr bool same = false;
template <class A> constexpr bool same<A, A> = true;
template <class T> constexpr bool is_float = same<T, f32> || same<T, f64>;

#ifdef STAYS_ON_CARD
__shared__ i64 resident_table[INLINE_TABLE];
#define TABLE_PARAMETER i64* mailbox
#define TABLE resident_table
#elif defined(INLINE_TABLE)
struct InlineTable { i64 slots[INLINE_TABLE]; };
#define TABLE_PARAMETER const __grid_constant__ InlineTable inline_table
#define TABLE const_cast<i64*>(inline_table.slots)
#else
#define TABLE_PARAMETER i64* size_table
#define TABLE size_table
#endif

// Lets the next kernel start, once every block of this one has come here. It will still wait for this one to end.
DEVICE void release_successor() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Comes before a kernel reads activations or counts, writes, or exits.
DEVICE void await_predecessor() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Ends a wait that has polled for 2^32 cycles. A block that another process preempts may resume much later, or on a
// multiprocessor with another clock. So this counts the changes of one bit of the clock, and a jump is one at most.
struct Patience {
    u32 ticks = 0;

    DEVICE bool is_spent() {
        ticks += (u32(clock()) >> 24 ^ ticks) & 1;
        return ticks > 256;
    }
};

// Fails the call, unless it has failed already. `step` is not zero, and tells a kernel its own failure from an
// earlier one: all its threads must agree on whether to work, whenever they look.
DEVICE void fail(i64* table, i64 step, u32 site, i64 value) {
    if (atomicCAS((u64*)(table + FAILED_SLOT), 0ull, (u64)step) != 0) return;
    volatile i64* status = (i64*)table[STATUS_SLOT];
    status[VALUE_WORD] = value;
    status[SITE_WORD] = (i64)site + 1;
}

// An index in `-extent..extent`, counted from the start. Any other gives zero, and fails the call if `used`.
DEVICE i64 checked_index(i64 index, i64 extent, bool used, i64* table, i64 step, u32 site) {
    const i64 at = index < 0 ? index + extent : index;
    if (u64(at) < u64(extent)) return at;
    if (used) fail(table, step, site, index);
    return 0;
}

// The same without a branch, so that the loads of many indices can be in flight at once.
DEVICE i64 checked_index(i64 index, i64 extent, bool used, bool& suspect) {
    const i64 at = index < 0 ? index + extent : index;
    suspect |= used && u64(at) >= u64(extent);
    return u64(at) < u64(extent) ? at : 0;
}

template <class T> DEVICE constexpr T lesser(T a, T b) { return b < a ? b : a; }
template <class T> DEVICE constexpr T greater(T a, T b) { return a < b ? b : a; }
template <class T> DEVICE constexpr T ceil_div(T a, int b) { return (a + (b - 1)) / b; }

template <class T> DEVICE T floor_div(T a, T b) {
    if (b == 0) return 0;
    const T quotient = a / b, rest = a - quotient * b;
    return quotient - (rest != 0 && (rest < 0) != (b < 0));
}

// Dividers take numbers that are not negative, and count a divisor of zero as one.
template <class T, u64 BY> struct StaticDivider {
    DEVICE T div(T n) const { return sizeof(T) == 4 && BY >> 32 == 0 ? T(u32(n) / u32(BY)) : T(u64(n) / BY); }
    DEVICE T mod(T n) const { return n - div(n) * T(BY); }
};

// For numbers below 2^31, by a multiplier and a shift that the host worked out.
struct FastDivider {
    i32 by;
    u64 magic;
    DEVICE i32 div(i32 n) const { return i32(u64(u32(n)) * u32(magic) >> u32(magic >> 32)); }
    DEVICE i32 mod(i32 n) const { return n - div(n) * by; }
};

template <class T> struct PlainDivider {
    T by;
    DEVICE T div(T n) const {
        return sizeof(T) == 4 ? T(u32(n) / greater(u32(by), 1u)) : T(u64(n) / greater(u64(by), 1ull));
    }
    DEVICE T mod(T n) const { return n - div(n) * by; }
};

#include "access.cuh"
#include "maths.cuh"
#include "codes.cuh"
