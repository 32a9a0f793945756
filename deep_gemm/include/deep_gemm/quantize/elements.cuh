// The input types of the casts, handled a 32-bit word at a time, and the conversion to FP8.
//
// `max_magnitude` works on each element of a word, lets NaN win, and leaves an arbitrary sign.
// `element` widens one element of a word to FP32, which is exact.
#pragma once

#include <deep_gemm/common.cuh>

namespace deep_gemm::quantize {

struct Bf16Words {
    using Bits = uint16_t;

    static DG_DEVICE uint32_t max_magnitude(uint32_t a, uint32_t b) {
        asm("max.NaN.xorsign.abs.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
        return a;
    }
    static DG_DEVICE float element(uint32_t word, int index) {
        // Volatile, or the compiler widens a whole patch ahead of its use and runs out of registers.
        if (index == 0) asm volatile("shl.b32 %0, %0, 16;" : "+r"(word));
        if (index == 1) asm volatile("and.b32 %0, %0, 0xffff0000;" : "+r"(word));
        return __uint_as_float(word);
    }
};

struct Fp16Words {
    using Bits = uint16_t;

    static DG_DEVICE uint32_t max_magnitude(uint32_t a, uint32_t b) {
        asm("max.NaN.xorsign.abs.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
        return a;
    }
    static DG_DEVICE float element(uint32_t word, int index) {
        float low, high;
        asm("{ .reg .f16 low, high; mov.b32 {low, high}, %2; cvt.f32.f16 %0, low; cvt.f32.f16 %1, high; }"
            : "=f"(low), "=f"(high)
            : "r"(word));
        return index == 0 ? low : high;
    }
};

DG_DEVICE float max_magnitude(float a, float b) {
    asm("max.NaN.xorsign.abs.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
}

struct Fp32Words {
    using Bits = uint32_t;

    static DG_DEVICE uint32_t max_magnitude(uint32_t a, uint32_t b) {
        return __float_as_uint(quantize::max_magnitude(__uint_as_float(a), __uint_as_float(b)));
    }
    static DG_DEVICE float element(uint32_t word, int) { return __uint_as_float(word); }
};

// The scale of a block whose largest magnitude is `amax`, with kExact rounded as the reference rounds it.
// The floor is FP32's least normal value, whose reciprocal is still finite.
template <bool kExact = true>
DG_DEVICE float block_scale(float amax, bool power_of_two) {
    constexpr float kFp8Max = 448.0f, kMinAmax = kFp8Max * 0x1p-126f;
    constexpr uint32_t kExponent = 0x7f800000, kMantissa = 0x007fffff, kNan = 0x7fc00000;
    const float floored = fmaxf(fabsf(amax), kMinAmax);
    const uint32_t bits = __float_as_uint(kExact ? __fdiv_rn(floored, kFp8Max) : floored * (1 / kFp8Max));
    if ((__float_as_uint(amax) & kExponent) == kExponent) return __uint_as_float(kNan);
    return __uint_as_float(power_of_two ? (bits + kMantissa) & kExponent : bits);
}

// Rounds to the nearest E4M3 values, ties to even, and packs them with `a` in the lowest byte.
DG_DEVICE uint32_t pack_fp8(float a, float b, float c, float d) {
    uint32_t word;
    asm("{ .reg .b16 low, high;"
        "  cvt.rn.satfinite.e4m3x2.f32 low, %2, %1;"
        "  cvt.rn.satfinite.e4m3x2.f32 high, %4, %3;"
        "  mov.b32 %0, {low, high}; }"
        : "=r"(word)
        : "f"(a), "f"(b), "f"(c), "f"(d));
    return word;
}

}  // namespace deep_gemm::quantize
