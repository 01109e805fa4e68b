// The warp-wide tensor-core instructions, and the groups in which asynchronous copies complete.
#pragma once
#include "common.cuh"

// Before sm_80, a copy is complete at once.
DEVICE void commit_copies() {
    if constexpr (__CUDA_ARCH__ >= 800) asm volatile("cp.async.commit_group;" ::: "memory");
}
template <int PENDING> DEVICE void wait_for_copies() {
    if constexpr (__CUDA_ARCH__ >= 800) asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

// Four 8x8 matrices of 16-bit elements. Lanes 8 * i to 8 * i + 7 give the shared addresses of the rows of matrix i.
template <bool TRANSPOSED = false> DEVICE void load_matrices(u32 (&to)[4], u32 row) {
#define LOAD_MATRICES(how)                                                          \
    asm volatile("ldmatrix.sync.aligned.m8n8.x4" how ".shared.b16 {%0, %1, %2, %3}, [%4];" \
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "r"(row) : "memory")
    if constexpr (TRANSPOSED) LOAD_MATRICES(".trans");
    else LOAD_MATRICES("");
}

// The instruction for each type that tensor cores multiply. `add` adds 16 rows of two chunks times 8 columns to four
// sums: two columns of row lane / 4, and the same of the row 8 below. `f32` is multiplied as TF32.
template <class A, class B = A> struct Mma;
#define MMA(A, B, Sum, kind, form)                                                                    \
    template <> struct Mma<A, B> {                                                                    \
        static DEVICE void add(Sum* sums, const u32 (&a)[4], u32 b0, u32 b1) {                        \
            asm("mma.sync.aligned.m16n8" form " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
                : kind(sums[0]), kind(sums[1]), kind(sums[2]), kind(sums[3])                          \
                : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));                      \
        }                                                                                             \
    }
#if __CUDA_ARCH__ < 800
// An instruction is one chunk deep, and for integers 8 rows high.
template <> struct Mma<f16> {
    static DEVICE void add(f32* sums, const u32 (&a)[4], u32 b0, u32 b1) {
        EACH(i, 2) {
            asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
                : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
                : "r"(a[2 * i]), "r"(a[2 * i + 1]), "r"(i == 0 ? b0 : b1));
        }
    }
};
#define INTEGER_MMA(A, B, types)                                                                      \
    template <> struct Mma<A, B> {                                                                    \
        static DEVICE void add(i32* sums, const u32 (&a)[4], u32 b0, u32 b1) {                        \
            EACH(i, 4) asm("mma.sync.aligned.m8n8k16.row.col.s32." types ".s32 {%0, %1}, {%2}, {%3}, {%0, %1};" \
                           : "+r"(sums[i % 2 * 2]), "+r"(sums[i % 2 * 2 + 1]) : "r"(a[i]), "r"(i < 2 ? b0 : b1)); \
        }                                                                                             \
    }
#else
#define INTEGER_MMA(A, B, types) MMA(A, B, i32, "+r", "k32.row.col.s32." types ".s32")
MMA(f16, f16, f32, "+f", "k16.row.col.f32.f16.f16.f32");
#endif
MMA(bf16, bf16, f32, "+f", "k16.row.col.f32.bf16.bf16.f32");
MMA(f32, f32, f32, "+f", "k8.row.col.f32.tf32.tf32.f32");
INTEGER_MMA(i8, i8, "s8.s8");
INTEGER_MMA(u8, i8, "u8.s8");
INTEGER_MMA(i8, u8, "s8.u8");
#if __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1204
MMA(f8e4m3fn, f8e4m3fn, f32, "+f", "k32.row.col.f32.e4m3.e4m3.f32");
#else
// Older compilers do not know that instruction.
template <> struct Mma<f8e4m3fn> {
    static DEVICE u32 wide(u32 word, int half) {
        asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(word) : "h"(u16(word >> 16 * half)));
        return word;
    }
    static DEVICE void add(f32* sums, const u32 (&a)[4], u32 b0, u32 b1) {
        EACH(h, 2)
            Mma<f16>::add(sums, {wide(a[0], h), wide(a[1], h), wide(a[2], h), wide(a[3], h)}, wide(b0, h), wide(b1, h));
    }
};
#endif

template <class T> DEVICE void mma(f32* sums, const u32 (&a)[4], u32 b0, u32 b1) { Mma<T>::add(sums, a, b0, b1); }
