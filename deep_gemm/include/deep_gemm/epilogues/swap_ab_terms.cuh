// The terms of a swap-AB tile's columns, of which a thread holds two in each step.
#pragma once

#include <deep_gemm/epilogues/epilogue.cuh>

namespace deep_gemm {

template <class Config, bool kGated>
class SwapAbTerms {
    using Shape = typename Config::Shape;

    static constexpr bool kHasScales = ColumnTerms::kHasScales<Config>;

public:
    DG_DEVICE SwapAbTerms(const ColumnTerms& terms, int warp)
        : terms_(terms), warp_(warp), exist_(!terms.are_trivial<Config>() || terms.alpha != 1) {}

    DG_DEVICE void apply(const Tile& tile, int step, typename Shape::Values& values) const {
        if (!exist_) return;
        const int column = tile.column + Shape::warp_column(warp_, step) + fresh_lane_index() / 4, n = terms_.n;
        uint32_t scales[2] = {}, biases[2] = {};
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            const int row = min(b_row<kGated>(column + 8 * half, n), n - 1);
            if (kHasScales) scales[half] = terms_.scales.load(terms_.scales.at(tile.b_batch, row, 0));
            if (terms_.bias.data) biases[half] = terms_.bias.bits(tile.b_batch, 0, row);
        }
        float factors[2], offsets[2];  // Widened only now, so that the four loads travel together.
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            factors[half] = kHasScales ? terms_.scales.value(scales[half]) : 1;
            offsets[half] = terms_.bias.data ? terms_.bias.value(biases[half]) : -0.0f;
        }
#pragma unroll
        for (int i = 0; i < Shape::Values::kValues && i / 8 * 16 < tile.rows; ++i)
            values[i] = fmaf(terms_.alpha, __fmul_rn(values[i], factors[i / 2 % 2]), offsets[i / 2 % 2]);
    }

private:
    const ColumnTerms& terms_;
    const int warp_;
    const bool exist_;
};

}  // namespace deep_gemm
