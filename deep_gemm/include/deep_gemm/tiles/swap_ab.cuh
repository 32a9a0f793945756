// The swap-AB tile: rows of `b` on the wgmma's M side, and rows of `a` on its N side, so that none is padded to 64.
#pragma once

#include <deep_gemm/tiles/tile.cuh>

namespace deep_gemm {

// A warpgroup covers its part of the tile in steps of kRows x 64. A stage holds kStageBlocks blocks of K.
// Two teams, each of kMathWarps, take the stages in turn. The stages must then be even in number: a team that skipped a
// barrier's phase could mistake it for the one before.
template <int kWarpgroupCount, int kStepCount, int kWgmmaN, int kBlocks, int kTeamCount>
struct SwapAbShape {
    static constexpr bool kSwapAB = true;
    static constexpr int kWarpgroups = kWarpgroupCount, kMathWarps = 4 * kWarpgroups, kStageBlocks = kBlocks;
    static constexpr int kTeams = kTeamCount;
    static constexpr int kSteps = kStepCount, kStepColumns = kWgmmaM, kRowUnit = kWgmmaN > 64 ? 16 : 8;
    static constexpr int kRows = kWgmmaN, kColumns = kWarpgroups * kSteps * kStepColumns;

    using Values = Accumulator<kRows>;

    DG_DEVICE static constexpr int step_column(int warpgroup, int step) {
        return (warpgroup * kSteps + step) * kStepColumns;
    }

    // The first of a warp's 16 columns.
    DG_DEVICE static constexpr int warp_column(int warp, int step) {
        return step_column(warp / 4, step) + warp % 4 * kWarpRows;
    }

    // A fragment is a float4 in each lane: 8 rows by 16 columns.
    static constexpr int kFragments = kRows / 8;

    DG_DEVICE static float4 fragment(const Values& values, int index) { return values.fragment(index); }

    // Trades a fragment's values so that each lane has four neighbouring columns.
    DG_DEVICE static Position by_columns(float4& x, int warp, int lane, int step, int index) {
        transpose_pair(x.x, x.y, 4), transpose_pair(x.z, x.w, 4);
        transpose_pair(x.x, x.z, 8), transpose_pair(x.y, x.w, 8);
        return {index * 8 + lane % 4 * 2 + lane / 4 % 2, warp_column(warp, step) + (lane & 8) + lane / 16 * 4};
    }
};

}  // namespace deep_gemm
