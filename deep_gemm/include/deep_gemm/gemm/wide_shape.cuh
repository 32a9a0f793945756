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

    static constexpr bool kScaled = Config::kScaleColumns > 0;  // FP8, not BF16.

    // Neighbouring columns that share a scale of `b` wherever the tile lies, and how many such runs a tile has.
    static constexpr int kRunColumns = greatest_common_divisor(kStepColumns, Config::kScaleColumns);
    static constexpr int kRuns = kColumns / kRunColumns;

    using Values = Accumulator<kStepColumns>;

    // A function, since the epilogue is itself defined in terms of this shape.
    DG_DEVICE static constexpr bool divides_k() { return Config::Epilogue::kSingleTile; }

    DG_DEVICE static constexpr int slab_row(int warpgroup, int step) {
        return (step % kRowSteps * kWarpgroups + warpgroup) * kSlabRows;
    }

    DG_DEVICE static constexpr int step_column(int step) { return step / kRowSteps * kStepColumns; }

    struct alignas(16) StageScales {
        float rows[kRows + 4];  // Starts at the multiple of four at or below the tile's first row.
        float runs[round_up(kRuns, 4)];
    };

    struct alignas(1024) StageTiles {
        uint8_t a[kRows][Config::kRowBytes], b[kColumns][Config::kRowBytes];
    };
};

// The row of `b` at an offset in a tile. Under a gated epilogue each half of the tile comes from one half of `b`.
template <class Config>
DG_DEVICE int b_row(int tile_column, int offset, int n) {
    constexpr int kHalf = WideShape<Config>::kColumns / 2;
    if constexpr (Config::Epilogue::kGated) return (tile_column + (offset >= kHalf ? n : 0)) / 2 + offset % kHalf;
    return tile_column + offset;
}

// The launch decides how many `StageTiles` follow this in shared memory.
template <class Config>
struct alignas(1024) WideShared {
    using Shape = WideShape<Config>;

    typename Config::Epilogue::Shared epilogue;
    typename Shape::StageScales scales[Shape::kScaled ? Config::kMaxStages : 1];
    StageBarriers barriers[Config::kMaxStages];
    TileQueue queue;

    DG_DEVICE typename Shape::StageTiles* tiles() { return reinterpret_cast<typename Shape::StageTiles*>(this + 1); }
};

}  // namespace deep_gemm
