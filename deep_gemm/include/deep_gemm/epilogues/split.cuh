// The wide kernel's epilogue when a cluster divides one tile's K.
#pragma once

#include <deep_gemm/epilogues/cluster_sum.cuh>
#include <deep_gemm/gemm/wide_shape.cuh>

namespace deep_gemm {

template <class Config>
class SplitEpilogue {
    using Shape = WideShape<Config>;
    static constexpr int kStepFragments = Shape::kStepColumns / 8;
    using Sum = ClusterSum<Shape::kMathWarps, Shape::kSteps * kStepFragments>;

    // Fragments of 8 rows by 16 columns, not 16 by 8, so that each store fills whole sectors of memory.
    struct ByRows {
        static constexpr int kValues = Shape::Values::kValues;
        static_assert(kStepFragments % 2 == 0);

        const typename Shape::Values& values;

        DG_DEVICE float4 fragment(int index) const {
            const float4 left = values.fragment(index & ~1), right = values.fragment(index | 1);
            return index % 2 ? float4{left.z, left.w, right.z, right.w} : float4{left.x, left.y, right.x, right.y};
        }
    };

public:
    static constexpr bool kSingleTile = true, kGated = false, kMayAdd = false;

    using Shared = typename Sum::Shared;

    DG_DEVICE SplitEpilogue(const Output& output, Shared& shared, int warp, int parts)
        : output_(output), sum_(shared, warp, parts) {}

    // Every math warp calls this for each step in turn, even if its own rows are dead: it sums for the others.
    DG_DEVICE void store(const Tile& tile, int step, typename Shape::Values (&totals)[Shape::kSteps]) {
        sum_.push(ByRows{totals[step]});
        if (step < Shape::kSteps - 1) return;
        const int lane = lane_index(), first_row = tile.row, first_column = tile.column, rows = tile.rows;
        const int batch = tile.d_batch;
        sum_.write(output_, [&](int warp, int index, float4 x, auto write) {
            transpose_pair(x.x, x.z, 1), transpose_pair(x.y, x.w, 1);  // To four neighbouring columns in each lane.
            const int of_step = index / kStepFragments, in_step = index % kStepFragments / 2 * 16;
            const int row = Shape::slab_row(warp / 4, of_step) + warp % 4 * kWarpRows + index % 2 * 8 + lane / 4;
            const int column = first_column + Shape::step_column(of_step) + in_step + lane % 2 * 8 + (lane & 2) * 2;
            write(batch, first_row + row, column, x, row < rows);
        });
    }

    DG_DEVICE void finish() {}

private:
    const Output& output_;
    Sum sum_;
};

}  // namespace deep_gemm
