// The swap-AB kernel's main loop. Its wgmmas are so short that it simply waits for each stage's.
#pragma once

#include <deep_gemm/tiles/shared.cuh>

namespace deep_gemm {

// The hook between how weights lie in a stage and what the wgmma takes for its M side. These need no change.
struct SharedWeights {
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
                multiply_bf16(totals);
        }
    }

private:
    DG_DEVICE void multiply_and_promote(int block, Values (&totals)[kSteps]) {
        Values partials[kBlocks * kSteps];
        start(partials, [&](int i, auto weights, TileAddress rows) { partials[i].multiply(weights, rows); });
        typename Config::ScaleLoader::Factors factors[kBlocks];
#pragma unroll
        for (int i = 0; i < kBlocks; ++i) factors[i].load(geometry_, shared_, ring_.stage, block + i, warp_);
        finish(partials);
#pragma unroll
        for (int i = 0; i < kBlocks * kSteps; ++i) {
            Values& total = totals[i % kSteps];
#pragma unroll
            for (int j = 0; j < Values::kValues; ++j)
                total[j] = factors[i / kSteps].promote(j, partials[i][j], total[j]);
        }
    }

    DG_DEVICE void multiply_bf16(Values (&totals)[kSteps]) {
        start(totals,
              [&](int i, auto weights, TileAddress rows) { totals[i % kSteps].multiply_bf16(weights, rows, true); });
        finish(totals);
    }

    // Calls `multiply` for each block and step of the stage, steps fastest.
    template <int kCount, class Multiply>
    DG_DEVICE void start(Values (&results)[kCount], Multiply multiply) {
        const uint32_t offset = ring_.stage * sizeof(Stage);
        const auto weights = [&](int i) {
            return Weights::fragments(shared_.stages() + ring_.stage, b_.plus_bytes(offset), i / kSteps,
                                      Shape::step_column(warp_ / 4, i % kSteps));
        };
        decltype(weights(0)) fragments[kBlocks * kSteps];
#pragma unroll
        for (int i = 0; i < kBlocks * kSteps; ++i) fragments[i] = weights(i);
#pragma unroll
        for (Values& result : results) result.fence_operand();
        cute::warpgroup_arrive();
#pragma unroll
        for (int i = 0; i < kBlocks * kSteps; ++i)
            multiply(i, fragments[i], a_.plus_bytes(offset).plus_rows(i / kSteps * Shape::kRows));
        cute::warpgroup_commit_batch();
    }

    template <int kCount>
    DG_DEVICE void finish(Values (&results)[kCount]) {
        cute::warpgroup_wait<0>();
        __syncwarp();  // Every lane has read the stage before one releases it.
        if (lane_index() == 0) shared_.barriers[ring_.stage].empty.arrive();
#pragma unroll
        for (Values& result : results) result.fence_operand();
    }

    const Geometry& geometry_;
    SharedStorage<Config>& shared_;
    const int warp_;
    const TileAddress a_, b_;
    RingCursor ring_;
};

}  // namespace deep_gemm
