// The swap-AB main loop's hook for MXFP4: each warp expands its own 16 rows into registers. See `SharedWeights`.
#pragma once

#include <cute/arch/copy_sm75.hpp>
#include <deep_gemm/mxfp4.cuh>
#include <deep_gemm/tiles/shared.cuh>

namespace deep_gemm {

template <class Config>
class Mxfp4Weights {
    static constexpr bool kScalesRows = !Config::ScaleLoader::kHasColumnScales;
    static constexpr int kSteps = Config::Shape::kSteps;

public:
    static constexpr bool kInRegisters = true;

    // The rows' scales travel while the tile is multiplied.
    DG_DEVICE Mxfp4Weights(const GemmParams<Config>& params, const Tile& tile, int warp) {
        const int n = params.geometry.n, first = tile.column + Config::Shape::warp_column(warp, 0) + lane_ / 4;
#pragma unroll
        for (int i = 0; i < 2 * kSteps && kScalesRows; ++i) {
            const int row = min(b_row<Config::Epilogue::kGated>(first + i / 2 * kWgmmaM + i % 2 * 8, n), n - 1);
            scales_[i / 2][i % 2] = *reinterpret_cast<const float*>(params.scales.b.at(tile.b_batch, row, 0));
        }
    }

    template <int kRows, class Stage>
    DG_DEVICE RegisterTile fragments(const Stage* stage, TileAddress, int block, int row) const {
        const auto* two = reinterpret_cast<const Mxfp4Unit*>(stage->b[block]) + row / 8 + threadIdx.x / 32 % 4 * 2;
        RegisterTile tile;
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            const uint32_t exponents = two[half].exponents[lane_ / 4];
            uint32_t codes[4];
            cute::SM75_U32x4_LDSM_N::copy(reinterpret_cast<const cute::uint128_t*>(two[half].codes)[lane_], codes[0],
                                          codes[1], codes[2], codes[3]);
#pragma unroll
            for (int step = 0; step < 4; ++step) {  // A dot product spares the logic pipe here too.
                const uint2 words = Mxfp4Table(__dp4a(exponents, 1u << 8 * step, 0u)).expand(codes[step]);
                tile.words[step][half] = words.x, tile.words[step][2 + half] = words.y;
            }
        }
        tile.fence_operand();
        return tile;
    }

    DG_DEVICE float finish(int step, int i, float total) const {
        return kScalesRows ? __fmul_rn(total, scales_[step][i / 2 % 2]) : total;
    }

private:
    const uint32_t lane_ = fresh_lane_index();
    float scales_[kSteps][2];
};

}  // namespace deep_gemm
