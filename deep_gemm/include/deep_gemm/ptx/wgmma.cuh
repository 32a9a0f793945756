// Warpgroup MMA (wgmma) on tiles in shared memory whose rows are 128 bytes of K, under the 128-byte swizzle.
#pragma once

#include <deep_gemm/common.cuh>
// The extended shapes need the definitions of the basic ones.
#include <cute/arch/mma_sm90_gmma.hpp>
#include <cute/arch/mma_sm90_gmma_ext.hpp>

namespace deep_gemm {

constexpr int kBlockK = 128;  // FP8 values of K that share a scale, and bytes in a tile's row.
constexpr int kWgmmaM = 64;   // The M of one wgmma. Each of the warpgroup's four warps holds 16.
constexpr int kWarpRows = 16;

template <int kColumns>
struct Atoms;

#define DG_ATOMS(N)                                                                          \
    template <>                                                                              \
    struct Atoms<N> {                                                                        \
        using Major = cute::SM90::GMMA::Major;                                               \
        using Fp8 = cute::SM90::GMMA::MMA_64x##N##x32_F32E4M3E4M3_SS_TN<>;                   \
        using Fp8FromRegisters = cute::SM90::GMMA::MMA_64x##N##x32_F32E4M3E4M3_RS_TN<>;      \
        template <bool kA, bool kB>                                                          \
        using Bf16 = cute::SM90::GMMA::MMA_64x##N##x16_F32BF16BF16_SS<Major(kA), Major(kB)>; \
    };
// clang-format off
DG_ATOMS(8) DG_ATOMS(16) DG_ATOMS(24) DG_ATOMS(32) DG_ATOMS(40) DG_ATOMS(48) DG_ATOMS(56) DG_ATOMS(64) DG_ATOMS(80)
DG_ATOMS(96) DG_ATOMS(112) DG_ATOMS(128) DG_ATOMS(144) DG_ATOMS(160) DG_ATOMS(176) DG_ATOMS(192) DG_ATOMS(224)
 DG_ATOMS(256)
#undef DG_ATOMS

// Where a tile starts, in the form that the MMA takes: 16-byte units within this CTA's shared memory.
struct TileAddress {
    // clang-format on
    uint32_t units;

    DG_DEVICE static TileAddress of(const void* tile) {
        return {uniform(cute::cast_smem_ptr_to_uint(tile) % (1 << 18) / 16)};
    }

    DG_DEVICE TileAddress plus_rows(uint32_t rows) const { return {units + rows * (kBlockK / 16)}; }
    DG_DEVICE TileAddress plus_bytes(uint32_t bytes) const { return {units + bytes / 16}; }

    // Rows of 64 or 32 bytes lie under the swizzle of that width.
    template <int kRowBytes = kBlockK>
    DG_DEVICE uint64_t descriptor(int byte_in_row) const {
        constexpr uint64_t kSwizzle = uint64_t(kRowBytes == 128 ? 1 : kRowBytes == 64 ? 2 : 3) << 62;
        constexpr uint64_t kEightRowStride = uint64_t(8 * kRowBytes / 16) << 32;
        return kSwizzle | kEightRowStride | (units + byte_in_row / 16);
    }

    // A transposed BF16 tile is a run of 64x64 boxes, in which each value of K has a row.
    DG_DEVICE uint64_t transposed_descriptor(int k) const {
        constexpr uint32_t kBoxStride = (64 * kBlockK / 16) << 16;
        return TileAddress{units + kBoxStride}.plus_rows(k).descriptor(0);
    }
};

// 64 rows by one block of K in E4M3, as four wgmmas take them from a warpgroup's registers.
struct RegisterTile {
    uint32_t words[4][4];

    DG_DEVICE void fence_operand() {
#pragma unroll
        for (int i = 0; i < 16; ++i) cute::warpgroup_fence_operand(words[i / 4][i % 4]);
    }
};

// A warpgroup's 64 x kColumns FP32 results. In a warp's 16 rows, lane l holds value i at
// row l / 4 + 8 * (i / 2 % 2) and column 8 * (i / 4) + 2 * (l % 4) + i % 2.
template <int kColumns>
struct Accumulator {
    static constexpr int kValues = kColumns / 2;

    float values[kValues];

    DG_DEVICE float& operator[](int i) { return values[i]; }

    // The values that this lane holds of columns 8 * index to 8 * index + 7.
    DG_DEVICE float4 fragment(int index) const {
        return {values[4 * index], values[4 * index + 1], values[4 * index + 2], values[4 * index + 3]};
    }

    // The MMA writes these registers behind the compiler's back: no access may move across this point.
    DG_DEVICE void fence_operand() {
#pragma unroll
        for (int i = 0; i < kValues; ++i) cute::warpgroup_fence_operand(values[i]);
    }

    // Starts `this = a @ b.T` for kBytes of each row, between `warpgroup_arrive` and `warpgroup_commit_batch`.
    template <int kBytes, int kRowBytes = kBytes>
    DG_DEVICE void multiply(TileAddress a, TileAddress b) {
#pragma unroll
        for (int k = 0; k < kBytes; k += 32)
            issue<typename Atoms<kColumns>::Fp8>(a.descriptor<kRowBytes>(k), b.descriptor<kRowBytes>(k), k > 0,
                                                 Indices{});
    }

    template <int kBytes, int kRowBytes>
    DG_DEVICE void multiply(const RegisterTile& a, TileAddress b) {
        static_assert(kBytes == kBlockK && kRowBytes == kBlockK);
#pragma unroll
        for (int i = 0; i < 4; ++i)
            issue<typename Atoms<kColumns>::Fp8FromRegisters>(a.words[i], b.descriptor(32 * i), i > 0, Indices{});
    }

    // The same for 64 BF16 values of K, and `this += a @ b.T` if `add`.
    template <bool kTransposedA = false, bool kTransposedB = false>
    DG_DEVICE void multiply_bf16(TileAddress a, TileAddress b, bool add) {
        using Atom = typename Atoms<kColumns>::template Bf16<kTransposedA, kTransposedB>;
#pragma unroll
        for (int k = 0; k < 64; k += 16)
            issue<Atom>(kTransposedA ? a.transposed_descriptor(k) : a.descriptor(2 * k),
                        kTransposedB ? b.transposed_descriptor(k) : b.descriptor(2 * k), add || k > 0, Indices{});
    }

private:
    using Indices = cute::make_int_sequence<kValues>;

    template <class Atom, int... kIndex>
    DG_DEVICE void issue(uint64_t a, uint64_t b, bool add, cute::int_sequence<kIndex...>) {
        Atom::fma(a, b, values[kIndex]..., cute::SM90::GMMA::ScaleOut(add));
    }

    template <class Atom, int... kIndex>
    DG_DEVICE void issue(const uint32_t (&a)[4], uint64_t b, bool add, cute::int_sequence<kIndex...>) {
        Atom::fma(a[0], a[1], a[2], a[3], b, values[kIndex]..., cute::SM90::GMMA::ScaleOut(add));
    }
};

}  // namespace deep_gemm
