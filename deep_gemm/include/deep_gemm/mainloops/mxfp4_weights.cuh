// The swap-AB main loop's hook for MXFP4: each warp expands its own 16 rows into registers. See `SharedWeights`.
#pragma once

#include <deep_gemm/mxfp4.cuh>
#include <deep_gemm/tiles/shared.cuh>

namespace deep_gemm {

template <class Config>
class Mxfp4Weights {
    static constexpr bool kScalesRows = !Config::ScaleLoader::kHasColumnScales;
    static_assert(Config::Shape::kSteps == 1);

public:
    static constexpr bool kInRegisters = true;

    // The rows' scales travel while the tile is multiplied.
    DG_DEVICE Mxfp4Weights(const GemmParams<Config>& params, const Tile& tile, int warp) {
        const int n = params.geometry.n,
                  first = tile.column + Config::Shape::warp_column(warp, 0) + fresh_lane_index() / 4;
#pragma unroll
        for (int half = 0; half < 2 && kScalesRows; ++half) {
            const int row = min(b_row<Config::Epilogue::kGated>(first + 8 * half, n), n - 1);
            scales_[half] = *reinterpret_cast<const float*>(params.scales.b.at(tile.b_batch, row, 0));
        }
    }

    template <class Stage>
    DG_DEVICE RegisterTile fragments(const Stage* stage, TileAddress, int block, int row) const {
        const auto* two = reinterpret_cast<const Mxfp4Unit*>(stage->b[block]) + row / 8 + threadIdx.x / 32 % 4 * 2;
        RegisterTile tile;
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            const Mxfp4Codes codes(two[half], lane_index());
#pragma unroll
            for (int step = 0; step < 4; ++step) {
                const uint2 words = codes.expand(step);
                tile.words[step][half] = words.x, tile.words[step][2 + half] = words.y;
            }
        }
        tile.fence_operand();
        return tile;
    }

    DG_DEVICE float finish(int, int i, float total) const {
        return kScalesRows ? __fmul_rn(total, scales_[i / 2 % 2]) : total;
    }

private:
    float scales_[2];
};

}  // namespace deep_gemm
