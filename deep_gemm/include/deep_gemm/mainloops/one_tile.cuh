// FP8 in a standard tile whose scales are all in shared memory. Within a stage, each block of K is scaled and added
// while the next ones' wgmmas run. Between stages, other warpgroups and other CTAs fill the gap.
#pragma once

#include <deep_gemm/mainloops/promotion.cuh>
#include <deep_gemm/tiles/standard.cuh>

namespace deep_gemm {

// The registers hold kPartials products.
template <class Config, int kPartials>
class OneTileLoop {
    using Shape = typename Config::Shape;
    using Values = typename Shape::Values;
    using Stage = typename Config::Loader::Stage;

    static constexpr int kBlocks = Shape::kStageBlocks, kAhead = kPartials - 1;
    static_assert(kPartials <= kBlocks);

public:
    DG_DEVICE OneTileLoop(const GemmParams<Config>& params, SharedStorage<Config>& shared, int warp)
        : geometry_(params.geometry),
          shared_(shared),
          row_(warp * kWarpRows + lane_index() / 4),
          a_(TileAddress::of(shared.stages()->a).plus_rows(Shape::step_row(warp / 4, 0))),
          b_(TileAddress::of(shared.stages()->b)) {}

    // Adds the tile's product to `totals`.
    DG_DEVICE void run(const Tile& tile, Values (&totals)[1]) {
        const auto* scales = Config::ScaleLoader::blocks(geometry_, shared_);
#pragma unroll 1
        for (int block = 0; block < tile.k_blocks; block += kBlocks, ring_.advance(geometry_.stages)) {
#pragma unroll
            for (int i = 0; i < kBlocks; ++i) promotions_[i].load(*scales++, row_);
            ring_.wait_until_full(shared_.barriers);
#pragma unroll
            for (int i = 0; i < kAhead; ++i) start(i);
            promote_from<0>(totals[0]);
        }
    }

private:
    DG_DEVICE void start(int block) {
        const uint32_t offset = ring_.stage * sizeof(Stage);
        Values& partial = partials_[block % kPartials];
        partial.fence_operand();
        cute::warpgroup_arrive();
        partial.template multiply<Config::FormatA::kRowBytes, kBlockK>(
            block_start<typename Config::FormatA, Shape::kRows>(a_.plus_bytes(offset), block),
            block_start<typename Config::FormatB, Shape::kColumns>(b_.plus_bytes(offset), block));
        cute::warpgroup_commit_batch();
    }

    template <int kBlock>
    DG_DEVICE void promote_from(Values& total) {
        constexpr int kLeft = kBlocks - 1 - kBlock;
        Values& partial = partials_[kBlock % kPartials];
        if (kAhead <= kLeft) start(kBlock + kAhead);
        cute::warpgroup_wait<(kAhead < kLeft ? kAhead : kLeft)>();
        partial.fence_operand();
        if (kLeft == 0) {
            __syncwarp();  // Every lane has read the stage before one releases it.
            shared_.barriers[ring_.stage].empty.arrive_if(lane_index() == 0);
        }
        promotions_[kBlock].template promote<false>(0, total, partial);
        total.fence_operand();  // Or the promotion may sink below the wgmma that reuses `partial`.
        if constexpr (kLeft > 0) promote_from<kBlock + 1>(total);
    }

    const Geometry& geometry_;
    SharedStorage<Config>& shared_;
    const int row_;  // The thread's first.
    const TileAddress a_, b_;
    RingCursor ring_;
    BlockPromotion<Config, 1> promotions_[kBlocks];
    Values partials_[kPartials];
};

}  // namespace deep_gemm
