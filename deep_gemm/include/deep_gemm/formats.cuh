// How an operand's values are stored. A kernel's config names a format for each of the two.
#pragma once

namespace deep_gemm {

// FP8, with a scale for each block of kScaleRows rows by kBlockK values of K.
template <int kRows, int kK>
struct E4M3 {
    static constexpr bool kScaled = true, kTransposed = false, kPacked = false;
    static constexpr int kScaleRows = kRows, kBlockK = kK, kRowBytes = kK;
};

// With `kTransposed`, M or N has the unit stride. Hopper reads only 16-bit operands that way.
template <bool kIsTransposed>
struct Bf16 {
    static constexpr bool kScaled = false, kTransposed = kIsTransposed, kPacked = false;
    static constexpr int kScaleRows = 0, kBlockK = 64, kRowBytes = 128;
};

// Prepared 4-bit weights: see `mxfp4.cuh`. They have no scale for a block of K, only one for each row, which
// multiplies the finished product.
struct Mxfp4 {
    static constexpr bool kScaled = true, kTransposed = false, kPacked = true;
    static constexpr int kScaleRows = 256, kBlockK = 128, kRowBytes = 68;
};

}  // namespace deep_gemm
