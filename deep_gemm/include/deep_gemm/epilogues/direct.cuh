// Stores the swap-AB tile straight from registers: its few rows would not fill a box of TMA's.
#pragma once

#include <deep_gemm/epilogues/linear.cuh>

namespace deep_gemm {

template <class Config>
class DirectEpilogue : public EpilogueDefaults {
    using Shape = typename Config::Shape;

public:
    struct Params {
        LinearOutput output;
    };

    DG_DEVICE static void prefetch(const Params& params, const Tile& tile, int blocks_left) {
        params.output.terms.template prefetch<Config, false>(tile, blocks_left);
    }

    DG_DEVICE static void zero_row(const Params& params, int row) { params.output.zero_row(row); }

    DG_DEVICE DirectEpilogue(const Params& params, const Geometry&, Shared&, int warp)
        : output_(params.output),
          warp_(warp),
          plain_(output_.is_plain()),
          has_terms_(!output_.terms.are_trivial<Config>() || output_.terms.alpha != 1) {}

    DG_DEVICE void store(const Tile& tile, int step, typename Shape::Values (&totals)[Shape::kSteps]) {
        if (has_terms_)
            output_.terms.apply<Config, false>(totals[step], tile.b_batch,
                                               tile.column + Shape::warp_column(warp_, step));
        plain_ ? write<true>(tile, step, totals[step]) : write<false>(tile, step, totals[step]);
    }

private:
    template <bool kPlain>
    DG_DEVICE void write(const Tile& tile, int step, const typename Shape::Values& values) {
#pragma unroll
        for (int index = 0; index < Shape::kFragments; ++index) {
            if (8 * index >= tile.rows) break;
            output_.write_fragment<Shape, kPlain>(tile, warp_, step, index, values.fragment(index),
                                                  [](float4 x, int) { return x; });
        }
    }

    const LinearOutput& output_;
    const int warp_;
    const bool plain_, has_terms_;
};

}  // namespace deep_gemm
