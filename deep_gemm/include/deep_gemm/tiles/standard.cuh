// The standard tile: rows of `a` on the wgmma's M side, and rows of `b` on its N side.
#pragma once

#include <deep_gemm/tiles/tile.cuh>

namespace deep_gemm {

// A warpgroup covers its part of the tile in steps of 64 x kStepColumns, rows fastest. The wgmma M tiles are dealt to
// the warpgroups in turn, so that a short tile still keeps them all busy.
template <int kWarpgroupCount, int kRowStepCount, int kColumnStepCount, int kWgmmaN, int kBlocks = 1>
struct StandardShape {
    static constexpr bool kSwapAB = false;
    static constexpr int kWarpgroups = kWarpgroupCount, kMathWarps = 4 * kWarpgroups, kTeams = 1;
    static constexpr int kStageBlocks = kBlocks;  // Of K.
    static constexpr int kRowSteps = kRowStepCount, kColumnSteps = kColumnStepCount, kSteps = kRowSteps * kColumnSteps;
    static constexpr int kStepColumns = kWgmmaN, kRowUnit = kWgmmaM;
    static constexpr int kRows = kWarpgroups * kRowSteps * kWgmmaM, kColumns = kColumnSteps * kStepColumns;

    using Values = Accumulator<kStepColumns>;

    DG_DEVICE static constexpr int step_row(int warpgroup, int step) {
        return (step % kRowSteps * kWarpgroups + warpgroup) * kWgmmaM;
    }

    DG_DEVICE static constexpr int step_column(int step) { return step / kRowSteps * kStepColumns; }

    // A fragment is a float4 in each lane: 8 rows by 16 columns, so that its stores fill whole sectors of memory.
    static constexpr int kFragments = kStepColumns / 8;

    DG_DEVICE static float4 fragment(const Values& values, int index) {
        const float4 left = values.fragment(index & ~1), right = values.fragment(index | 1);
        return index % 2 ? float4{left.z, left.w, right.z, right.w} : float4{left.x, left.y, right.x, right.y};
    }

    // Trades a fragment's values so that each lane has four neighbouring columns.
    DG_DEVICE static Position by_columns(float4& x, int warp, int lane, int step, int index) {
        transpose_pair(x.x, x.z, 1), transpose_pair(x.y, x.w, 1);
        return {step_row(warp / 4, step) + warp % 4 * kWarpRows + index % 2 * 8 + lane / 4,
                step_column(step) + index / 2 * 16 + lane % 2 * 8 + (lane & 2) * 2};
    }
};

}  // namespace deep_gemm
