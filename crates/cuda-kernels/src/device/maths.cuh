// The scalar operations that C++ does not have, or has with another meaning than the reference evaluator's.
#pragma once

// Integers wrap, so they are computed without a sign.
template <bool WIDE> struct WrappingOf { typedef u32 type; };
template <> struct WrappingOf<true> { typedef u64 type; };
template <class T> using Wrapping = typename WrappingOf<sizeof(T) == 8>::type;
template <class T> constexpr bool is_signed = T(-1) < T(0);

template <class T> DEVICE T op_add(T a, T b) {
    if constexpr (is_float<T>) return a + b;
    else return T(Wrapping<T>(a) + Wrapping<T>(b));
}
template <class T> DEVICE T op_sub(T a, T b) {
    if constexpr (is_float<T>) return a - b;
    else return T(Wrapping<T>(a) - Wrapping<T>(b));
}
template <class T> DEVICE T op_mul(T a, T b) {
    if constexpr (is_float<T>) return a * b;
    else return T(Wrapping<T>(a) * Wrapping<T>(b));
}
template <class T> DEVICE T op_neg(T x) {
    if constexpr (is_float<T>) return -x;
    else return op_sub(T(0), x);
}
template <class T> DEVICE T op_abs(T x) {
    if constexpr (is_float<T>) return fabs(x);
    else return x < T(0) ? op_neg(x) : x;
}
template <class T> DEVICE T op_sign(T x) { return x > T(0) ? T(1) : x < T(0) ? T(-1) : x; }
template <class T> DEVICE T op_not(T x) {
    if constexpr (same<T, bool>) return !x;
    else if constexpr (is_float<T>) return x;
    else return T(~x);
}
template <class T> DEVICE T op_div(T a, T b) {
    if constexpr (is_float<T>) return a / b;
    else return b == T(0) ? T(0) : is_signed<T> && b == T(-1) ? op_neg(a) : T(a / b);
}
template <class T> DEVICE T op_rem(T a, T b) {
    if constexpr (is_float<T>) return fmod(a, b);
    else return b == T(0) || (is_signed<T> && b == T(-1)) ? T(0) : T(a % b);
}
template <class T> DEVICE T op_mod(T a, T b) {
    const T rest = op_rem(a, b);
    return rest != T(0) && (rest < T(0)) != (b < T(0)) ? op_add(rest, b) : rest;
}
template <class T> DEVICE T op_pow(T a, T b) {
    if constexpr (is_float<T>) return pow(a, b);
    else {
        if (b < T(0)) return a == T(1) || a == T(-1) ? (b & 1 ? a : T(1)) : T(0);
        T power = 1;
        ROLLED for (Wrapping<T> left = b; left != 0; left >>= 1, a = op_mul(a, a)) {
            if (left & 1) power = op_mul(power, a);
        }
        return power;
    }
}
template <class T> DEVICE T op_min(T a, T b) { return a < b || a != a ? a : b; }
template <class T> DEVICE T op_max(T a, T b) { return a > b || a != a ? a : b; }
#if __CUDA_ARCH__ >= 800
DEVICE f32 op_min(f32 a, f32 b) {
    asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
}
DEVICE f32 op_max(f32 a, f32 b) {
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
}
#endif
template <class T> DEVICE T op_shiftleft(T a, T b) { return u64(b) < 8 * sizeof(T) ? T(Wrapping<T>(a) << b) : T(0); }
template <class T> DEVICE T op_shiftright(T a, T b) {
    return u64(b) < 8 * sizeof(T) ? T(a >> b) : T(a < T(0) ? -1 : 0);
}

template <class T> DEVICE T op_sigmoid(T x) { return T(1) / (T(1) + exp(-x)); }
// Within a last bit, and without a division's branch, which would keep a thread's elements from overlapping.
DEVICE f32 op_sigmoid(f32 x) {
    asm("rcp.approx.f32 %0, %1;" : "=f"(x) : "f"(1.f + expf(-x)));
    return x;
}
// By `erfc`, which does not cancel for a negative `x`.
template <class T> DEVICE T op_gelu(T x) { return T(0.5) * x * erfc(x * T(-0.70710678118654752440)); }
DEVICE f32 op_roundtof16(f32 x) { return unpack<f16>(pack2<f16>(x, x), false); }
DEVICE f32 op_roundtobf16(f32 x) { return unpack<bf16>(pack2<bf16>(x, x), false); }

template <class To, class From> DEVICE To op_cast(From x) {
    if constexpr (!is_float<From> || is_float<To> || same<To, bool>) return To(x);
    else if constexpr (same<To, u64>) return x != x ? 0 : same<From, f32> ? __float2ull_rz(x) : __double2ull_rz(x);
    else return To(x != x ? 0 : same<From, f32> ? __float2ll_rz(x) : __double2ll_rz(x));
}

// Never contracted into a fused multiply-add, for results that decide an index or a comparison.
DEVICE f32 exact_mul(f32 a, f32 b) { return __fmul_rn(a, b); }
DEVICE f64 exact_mul(f64 a, f64 b) { return __dmul_rn(a, b); }

// For results that are about to be rounded to 16 bits.
DEVICE f32 fast_exp2(f32 x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}
DEVICE f32 fast_reciprocal(f32 x) {
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}
DEVICE f32 fast_tanh(f32 x) {
    asm("tanh.approx.f32 %0, %0;" : "+f"(x));
    return x;
}
DEVICE f32 fast_sqrt(f32 x) {
    asm("sqrt.approx.f32 %0, %0;" : "+f"(x));
    return x;
}
DEVICE f32 fast_div(f32 a, f32 b) { return a * fast_reciprocal(b); }
DEVICE f32 fast_exp(f32 x) { return fast_exp2(x * 1.44269504f); }
DEVICE f32 fast_sigmoid(f32 x) { return fast_reciprocal(1.f + fast_exp(-x)); }
// `x * sigmoid(x)`.
DEVICE f32 fast_silu(f32 x) { return fmaf(0.5f * x, fast_tanh(0.5f * x), 0.5f * x); }
// The polynomial is a fit of `atanh(erf(x / sqrt(2)))` that leaves Gelu within 3e-5. Beyond 7 the tanh is flat.
DEVICE f32 fast_gelu(f32 x) {
    const f32 square = fminf(x * x, 49.f);
    const f32 inner = x * fmaf(square, fmaf(square, -3.515168e-4f, 3.700565e-2f), 0.7975079f);
    return fmaf(0.5f * x, fast_tanh(inner), 0.5f * x);
}
