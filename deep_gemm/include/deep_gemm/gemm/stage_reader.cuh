// A math warp's view of the wide kernel's ring of stages.
#pragma once

#include <deep_gemm/gemm/wide_shape.cuh>

namespace deep_gemm {

template <class Config>
class StageReader {
    using Shape = WideShape<Config>;

public:
    DG_DEVICE StageReader(WideShared<Config>& shared, int stages, const Teamwork& team, int warpgroup)
        : shared_(shared),
          stages_(stages),
          a_(TileAddress::of(shared.tiles()->a[warpgroup * kSlabRows])),
          b_(TileAddress::of(shared.tiles()->b)),
          releases_(lane_index() < team.sharers()),
          empty_(shared.barriers->empty.twin(team.sharers() > 1 ? lane_index() % 2 : cute::block_rank_in_cluster())) {}

    // Waits for the next stage's data and returns its index.
    DG_DEVICE uint32_t acquire() {
        ring_.wait_until_full(shared_.barriers);
        const uint32_t stage = ring_.stage;
        ring_.advance(stages_);
        return stage;
    }

    // Tells each CTA that writes into the stage that this warp has read all of it.
    DG_DEVICE void release(uint32_t stage) {
        __syncwarp();
        if (releases_) empty_.plus_bytes(stage * sizeof(StageBarriers)).arrive();
    }

    // Starts the FP8 MMA of one step, as a group of its own.
    DG_DEVICE void start_product(uint32_t stage, int step, typename Shape::Values& product) const {
        product.pin();
        cute::warpgroup_arrive();
        product.template multiply<Config::kRowBytes>(a(stage, step), b(stage, step));
        cute::warpgroup_commit_batch();
    }

    DG_DEVICE TileAddress a(uint32_t stage, int step) const { return at(a_, stage, Shape::slab_row(0, step)); }
    DG_DEVICE TileAddress b(uint32_t stage, int step) const { return at(b_, stage, Shape::step_column(step)); }
    DG_DEVICE const typename Shape::StageScales& scales(uint32_t stage) const { return shared_.scales[stage]; }

private:
    DG_DEVICE static TileAddress at(TileAddress first, uint32_t stage, int row) {
        return {first.units + stage * uint32_t(sizeof(typename Shape::StageTiles) / 16) + row * Config::kRowBytes / 16};
    }

    WideShared<Config>& shared_;
    const uint32_t stages_;
    const TileAddress a_, b_;
    const bool releases_;
    const PeerBarrier empty_;  // The first stage's, in the CTA that this lane tells.
    RingCursor ring_;
};

}  // namespace deep_gemm
