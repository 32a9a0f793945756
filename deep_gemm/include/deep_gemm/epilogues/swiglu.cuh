// `silu(gate) * up`, cast to FP8 with one scale for each row of the tile, so the wide product never reaches memory.
#pragma once

#include <deep_gemm/epilogues/output.cuh>
#include <deep_gemm/gemm/wide_shape.cuh>
#include <deep_gemm/quantize/block_scales.cuh>
#include <deep_gemm/quantize/elements.cuh>

namespace deep_gemm {

// The tile's first step is 128 gate columns and its second the matching up columns, so a thread holds both.
template <class Config>
class SwigluEpilogue {
    using Shape = WideShape<Config>;
    using Values = typename Shape::Values;

    static constexpr int kColumns = 128, kPitch = kColumns + 16;  // The padding spreads rows over the banks.
    static_assert(Shape::kRowSteps == 1 && Shape::kColumnSteps == 2 && Shape::kStepColumns == kColumns);

public:
    static constexpr bool kSingleTile = false, kGated = true, kMayAdd = false;

    struct Shared {
        alignas(16) uint8_t rows[Shape::kMathWarps][kWarpRows][kPitch];

        DG_DEVICE void init(int) {}
    };

    DG_DEVICE SwigluEpilogue(const Output& output, Shared& shared, int warp, int)
        : output_(output), buffer_(shared.rows[warp]), warp_row_(warp * kWarpRows) {}

    // Does all its work at the first step, while both totals are still whole.
    DG_DEVICE void store(const Tile& tile, int step, Values (&totals)[2]) {
        const int rows = tile.rows - warp_row_, row = tile.row + warp_row_, column = tile.column / 2;
        if (step > 0 || rows <= 0 || tile.column >= output_.columns) return;
        const int lane = lane_index();
        Values& values = totals[0];
#pragma unroll
        for (int i = 0; i < Values::kValues; ++i)
            values[i] = __fdividef(values[i], 1 + __expf(-values[i])) * totals[1][i];

        __syncwarp();  // The last tile's rows have been read.
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            const int own_row = lane / 4 + 8 * half;
            const float scale = stage_row(values, half, buffer_[own_row]);
            if (lane % 4 == 0 && own_row < rows)
                *const_cast<float*>(output_.scale_d.at(tile.d_batch, row + own_row, column / kColumns)) = scale;
        }
        __syncwarp();
#pragma unroll 1
        for (int i = lane / 8; i < min(rows, kWarpRows); i += 4)
            reinterpret_cast<uint4*>(output_.d.row_start(tile.d_batch, row + i) + column)[lane % 8] =
                reinterpret_cast<const uint4*>(buffer_[i])[lane % 8];
    }

    DG_DEVICE void finish() {}

private:
    // Four lanes hold a row between them. Returns its scale.
    DG_DEVICE static float stage_row(Values& values, int half, uint8_t* to) {
        float largest = 0;
#pragma unroll
        for (int i = 0; i < kColumns / 4; ++i)
            largest = quantize::max_magnitude(largest, values[i / 2 * 4 + 2 * half + i % 2]);
        largest = quantize::max_magnitude(largest, __shfl_xor_sync(kAllLanes, largest, 1));
        largest = quantize::max_magnitude(largest, __shfl_xor_sync(kAllLanes, largest, 2));

        const float scale = quantize::block_scale(largest, false);
        const float inverse = __fdividef(1, scale);
        uint16_t* pairs = reinterpret_cast<uint16_t*>(to) + lane_index() % 4;
#pragma unroll
        for (int i = 2 * half; i < Values::kValues; i += 4)
            pairs[i / 4 * 4] = quantize::pack_fp8(values[i] * inverse, values[i + 1] * inverse, 0, 0);
        return scale;
    }

    const Output& output_;
    uint8_t (*buffer_)[kPitch];
    int warp_row_;
};

}  // namespace deep_gemm
