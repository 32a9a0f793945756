// The swap-AB kernel's main loop. Its wgmmas are so short that it simply waits for each stage's.
#pragma once

#include <deep_gemm/tiles/shared.cuh>

namespace deep_gemm {

// The hook between how weights lie in a stage and what the wgmma takes for its M side. These need no change.
struct SharedWeights {
    static constexpr bool kInRegisters = false;

    template <class Stage>
    DG_DEVICE static TileAddress fragments(const Stage*, TileAddress first, int block, int row) {
        return first.plus_bytes(block * sizeof(Stage::b[0])).plus_rows(row);
    }
};

template <class Config, class Weights>
class SwapAbLoop {
    using Shape = typename Config::Shape;
    using Values = typename Shape::Values;
    using Stage = typename Config::Loader::Stage;

    static constexpr int kBlocks = Shape::kStageBlocks, kSteps = Shape::kSteps;
    static_assert(Config::FormatA::kScaled || kSteps == 1);
    // Blocks whose wgmmas are in flight together. Two CTAs share an SM's registers, so steps take turns.
    static constexpr int kTogether = Weights::kInRegisters && Shape::kRows * Shape::kWarpgroups > 16 ? 1 : kBlocks;

public:
    DG_DEVICE SwapAbLoop(const Geometry& geometry, SharedStorage<Config>& shared, int warp)
        : geometry_(geometry),
          shared_(shared),
          warp_(warp),
          a_(TileAddress::of(shared.stages()->a)),
          b_(TileAddress::of(shared.stages()->b)) {}

    // Adds the tile's product to `totals`.
    DG_DEVICE void run(int k_blocks, Values (&totals)[kSteps]) {
#pragma unroll 1
        for (int block = 0; block < k_blocks; block += kBlocks, ring_.advance(geometry_.stages)) {
            ring_.wait_until_full(shared_.barriers);
            if constexpr (Config::ScaleLoader::kLoadsRows) fence_proxy_async();  // Orders its stores before the wgmmas.
            if constexpr (Config::FormatA::kScaled)
                multiply_and_promote(block, totals);
            else
                multiply_bf16(totals[0]);
        }
    }

private:
    DG_DEVICE void multiply_and_promote(int block, Values (&totals)[kSteps]) {
#pragma unroll
        for (int first = 0; first < kBlocks; first += kTogether) {
            typename Config::ScaleLoader::Factors factors[kTogether];
#pragma unroll
            for (int step = 0; step < kSteps; ++step) {
                Values partials[kTogether];
#pragma unroll
                for (int i = 0; i < kTogether; ++i) {
                    const auto weights = weights_of(first + i, step);
                    begin(partials[i], i == 0 || Weights::kInRegisters);
                    partials[i].multiply(weights, rows_of(first + i));
                }
                cute::warpgroup_commit_batch();
#pragma unroll
                for (int i = 0; i < kTogether; ++i)
                    if (step == 0) factors[i].load(geometry_, shared_, ring_.stage, block + first + i, warp_);
                finish(step == kSteps - 1 && first + kTogether == kBlocks);
#pragma unroll
                for (int i = 0; i < kTogether; ++i) {
                    partials[i].fence_operand();
#pragma unroll
                    for (int j = 0; j < Values::kValues; ++j)
                        totals[step][j] = factors[i].promote(j, partials[i][j], totals[step][j]);
                }
            }
        }
    }

    DG_DEVICE void multiply_bf16(Values& total) {
        begin(total, true);
#pragma unroll
        for (int i = 0; i < kBlocks; ++i) total.multiply_bf16(weights_of(i, 0), rows_of(i), true);
        cute::warpgroup_commit_batch();
        finish(true);
        total.fence_operand();
    }

    DG_DEVICE auto weights_of(int block, int step) {
        return Weights::fragments(shared_.stages() + ring_.stage, b_.plus_bytes(ring_.stage * sizeof(Stage)), block,
                                  Shape::step_column(warp_ / 4, step));
    }

    DG_DEVICE TileAddress rows_of(int block) const {
        return a_.plus_bytes(ring_.stage * sizeof(Stage)).plus_rows(block * Shape::kRows);
    }

    DG_DEVICE static void begin(Values& result, bool wrote_registers) {
        if (wrote_registers) result.fence_operand(), cute::warpgroup_arrive();
    }

    DG_DEVICE void finish(bool releases) {
        cute::warpgroup_wait<0>();
        __syncwarp();  // Every lane has read the stage before one releases it.
        if (releases && lane_index() == 0) shared_.barriers[ring_.stage].empty.arrive();
    }

    const Geometry& geometry_;
    SharedStorage<Config>& shared_;
    const int warp_;
    const TileAddress a_, b_;
    RingCursor ring_;
};

}  // namespace deep_gemm
