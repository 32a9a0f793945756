// Casts rows to FP8 in passing: a thread has a piece of 16 values, and eight neighbouring lanes a block of 128.
#pragma once

#include <deep_gemm/quantize/elements.cuh>
#include <deep_gemm/tensors.cuh>

namespace deep_gemm::quantize {

struct Piece {
    static constexpr int kValues = 16, kLanesPerBlock = 8;

    struct Cast {
        uint4 data;
        float scale;
    };

    uint4 low, high;

    // Zeros unless it is `live`. The address is a multiple of 16 bytes.
    DG_DEVICE static Piece load(const uint8_t* from, bool live) {
        if (!live) return {};
        return {reinterpret_cast<const uint4*>(from)[0], reinterpret_cast<const uint4*>(from)[1]};
    }

    // A whole warp calls this, with BF16 or FP16. With kExact it gives the bits of `per_token_cast_to_fp8`. Without, it
    // saves two divisions, and the scale may differ in its last bit.
    template <bool kExact = true>
    DG_DEVICE Cast cast(Dtype dtype) const {
        return dtype == Dtype::kBfloat16 ? cast<Bf16Words, kExact>() : cast<Fp16Words, kExact>();
    }

private:
    template <class Words, bool kExact>
    DG_DEVICE Cast cast() const {
        const uint32_t words[] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
        uint32_t amax = words[0];
#pragma unroll
        for (int i = 1; i < kValues / 2; ++i) amax = Words::max_magnitude(amax, words[i]);
#pragma unroll
        for (int lanes = 1; lanes < kLanesPerBlock; lanes *= 2)
            amax = Words::max_magnitude(amax, __shfl_xor_sync(kAllLanes, amax, lanes));
        const float scale = block_scale<kExact>(Words::element(Words::max_magnitude(amax, amax >> 16), 0), false);
        const float multiplier = kExact ? __frcp_rn(scale) : __fdividef(1, scale);

        const auto scaled = [&](int i) { return __fmul_rn(Words::element(words[i / 2], i % 2), multiplier); };
        const auto packed = [&](int i) { return pack_fp8(scaled(i), scaled(i + 1), scaled(i + 2), scaled(i + 3)); };
        return {{packed(0), packed(4), packed(8), packed(12)}, scale};
    }
};

}  // namespace deep_gemm::quantize
