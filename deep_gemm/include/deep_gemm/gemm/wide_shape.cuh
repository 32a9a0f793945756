// The geometry of the wide kernel's tile.
#pragma once

#include <deep_gemm/schedulers/tile.cuh>

namespace deep_gemm {

// A warpgroup covers its part of the tile in steps of 64 x kStepColumns, rows fastest.
// The tile's slabs are dealt to the warpgroups in turn, so that a short tile still keeps them all busy.
template <class Config>
struct WideShape {
    static constexpr int kWarpgroups = Config::kWarpgroups, kMathWarps = 4 * kWarpgroups;
    static constexpr int kRowSteps = Config::kRowSteps, kColumnSteps = Config::kColumnSteps;
    static constexpr int kSteps = kRowSteps * kColumnSteps, kStepColumns = Config::kStepColumns;
    static constexpr int kRows = kWarpgroups * kRowSteps * kSlabRows, kColumns = kColumnSteps * kStepColumns;

    // Neighbouring columns that share a scale of `b` wherever the tile lies, and how many such runs a tile has.
    static constexpr int kRunColumns = Config::kColumnScales ? 1 : kStepColumns & -kStepColumns;
    static constexpr int kRuns = kColumns / kRunColumns;
    static_assert(kRunColumns <= 128);

    using Values = Accumulator<kStepColumns>;

    DG_DEVICE static constexpr int slab_row(int warpgroup, int step) {
        return (step % kRowSteps * kWarpgroups + warpgroup) * kSlabRows;
    }

    DG_DEVICE static constexpr int step_column(int step) { return step / kRowSteps * kStepColumns; }

    struct alignas(16) StageScales {
        float rows[kRows + 4];  // Starts at the multiple of four at or below the tile's first row.
        float runs[round_up(kRuns, 4)];
    };

    struct alignas(1024) StageTiles {
        uint8_t a[kRows][kBlockK], b[kColumns][kBlockK];
    };
};

// The launch decides how many `StageTiles` follow this in shared memory.
template <class Config>
struct alignas(1024) WideShared {
    using Shape = WideShape<Config>;

    typename Config::Epilogue::Shared epilogue;
    typename Shape::StageScales scales[Config::kMaxStages];
    StageBarriers barriers[Config::kMaxStages];
    TileQueue queue;

    DG_DEVICE typename Shape::StageTiles* tiles() { return reinterpret_cast<typename Shape::StageTiles*>(this + 1); }
};

}  // namespace deep_gemm
