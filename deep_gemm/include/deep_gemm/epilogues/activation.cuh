// Applies an activation to the FP32 products and casts it to FP8, with one scale for each row of the tile's 128
// results. The products never reach memory.
#pragma once

#include <deep_gemm/epilogues/activation_base.cuh>

namespace deep_gemm {

// In the standard tile, four lanes hold a row between them.
template <class Config, bool kHasGate>
class ActivationEpilogue : public ActivationBase<Config, kHasGate> {
    using Base = ActivationBase<Config, kHasGate>;
    using Shape = typename Config::Shape;
    using Values = typename Shape::Values;
    using Base::kColumnsPerResult, Base::kResults;

    static constexpr int kPitch = kResults + 16;  // The padding spreads rows over the banks.
    static_assert(kResults == 128 && Shape::kRowSteps == 1);

public:
    struct Shared {
        alignas(16) uint8_t rows[Shape::kMathWarps][kWarpRows][kPitch];
    };

    DG_DEVICE ActivationEpilogue(const ActivationParams& params, const Geometry&, Shared& shared, int warp)
        : params_(params), buffer_(shared.rows[warp]), warp_row_(warp * kWarpRows) {}

    // Does all its work at the first step, while all the totals are still whole.
    DG_DEVICE void store(const Tile& tile, int step, Values (&totals)[Shape::kSteps]) {
        const int rows = tile.rows - warp_row_, results = (params_.terms.n - tile.column) / kColumnsPerResult;
        if (step > 0 || rows <= 0 || results <= 0) return;
        const int lane = fresh_lane_index();
#pragma unroll
        for (int i = 0; i < Shape::kSteps; ++i) {
            if (!params_.terms.are_trivial<Config>())
                params_.terms.apply<Config, kHasGate>(totals[i], tile.b_batch, tile.column + Shape::step_column(i),
                                                      buffer_, lane);
            Base::template activate<4>(params_.activation, totals[i], Shape::kStepColumns);
        }
        __syncwarp();  // The buffer's last contents have been read.
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            const int row = lane / 4 + 8 * half;
            const float scale = stage_row(totals, half, results, buffer_[row] + lane % 4 * 2);
            if (lane % 4 == 0 && row < rows) Base::store_scale(params_, tile, warp_row_ + row, scale);
        }
        __syncwarp();
        if (lane % 8 * 16 >= results) return;
#pragma unroll 1
        for (int row = lane / 8; row < min(rows, kWarpRows); row += 4) {
            uint8_t* to =
                params_.d.row_start(tile.d_batch, tile.row + warp_row_ + row) + tile.column / kColumnsPerResult;
            reinterpret_cast<uint4*>(to)[lane % 8] = reinterpret_cast<const uint4*>(buffer_[row])[lane % 8];
        }
    }

private:
    // Returns the row's scale. Only the first `results`, a multiple of 32, exist.
    DG_DEVICE static float stage_row(Values (&totals)[Shape::kSteps], int half, int results, uint8_t* to) {
        // The lane holds two of each eight results.
        const auto result = [&](int eighth, int i) {
            const int index = 4 * kColumnsPerResult * eighth + 2 * half + i;
            return totals[index / Values::kValues][index % Values::kValues];
        };
        float largest = 0;
#pragma unroll
        for (int first = 0; first < kResults; first += 32) {
            float of_run = largest;
#pragma unroll
            for (int i = 0; i < 8; ++i) of_run = quantize::max_magnitude(of_run, result(first / 8 + i / 2, i % 2));
            if (first == 0 || first < results) largest = of_run;  // Testing the first run too would spill.
        }
        largest = quantize::max_magnitude(largest, __shfl_xor_sync(kAllLanes, largest, 1));
        largest = quantize::max_magnitude(largest, __shfl_xor_sync(kAllLanes, largest, 2));

        const float scale = quantize::block_scale(largest, false), inverse = __fdividef(1, scale);
#pragma unroll
        for (int i = 0; i < kResults / 8; ++i)
            reinterpret_cast<uint16_t*>(to)[4 * i] =
                quantize::pack_fp8(result(i, 0) * inverse, result(i, 1) * inverse, 0, 0);
        return scale;
    }

    const ActivationParams& params_;
    uint8_t (*buffer_)[kPitch];
    int warp_row_;
};

}  // namespace deep_gemm
