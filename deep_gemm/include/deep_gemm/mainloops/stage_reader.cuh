// A math warp's view of the standard kernel's ring of stages.
#pragma once

#include <deep_gemm/tiles/shared.cuh>

namespace deep_gemm {

template <class Config>
class StageReader {
    using Shape = typename Config::Shape;
    using Stage = typename Config::Loader::Stage;

    static constexpr int kRowBytes = Config::FormatA::kRowBytes;
    static_assert(!Config::ScaleLoader::kStoresRows);

public:
    DG_DEVICE StageReader(const Geometry& geometry, SharedStorage<Config>& shared, int warpgroup)
        : shared_(shared),
          stages_(geometry.stages),
          a_(TileAddress::of(shared.stages()->a[0][warpgroup * kWgmmaM])),
          b_(TileAddress::of(shared.stages()->b)),
          releases_(lane_index() < geometry.cluster.multicast_size()),
          empty_(shared.barriers->empty.remote(geometry.cluster.multicast_size() > 1 ? lane_index() % 2
                                                                                     : cute::block_rank_in_cluster())) {
    }

    // Waits for the next stage's data and returns its index.
    DG_DEVICE uint32_t acquire() {
        Config::Expander::ready(shared_, ring_.stage).wait(ring_.phase);
        const uint32_t stage = ring_.stage;
        ring_.advance(stages_);
        return stage;
    }

    // Tells each CTA that writes into the stage that this warp has read all of it.
    DG_DEVICE void release(uint32_t stage) {
        __syncwarp();
        if (releases_) empty_.plus_bytes(stage * sizeof(StageBarriers)).arrive();
    }

    // Starts the FP8 wgmmas of one step, as a group of their own.
    DG_DEVICE void start_product(uint32_t stage, int step, typename Shape::Values& product) const {
        product.fence_operand();
        cute::warpgroup_arrive();
        product.template multiply<kRowBytes>(a(stage, step), b(stage, step));
        cute::warpgroup_commit_batch();
    }

    DG_DEVICE TileAddress a(uint32_t stage, int step) const { return at(a_, stage, Shape::step_row(0, step)); }
    DG_DEVICE TileAddress b(uint32_t stage, int step) const { return at(b_, stage, Shape::step_column(step)); }
    DG_DEVICE const auto& scales(uint32_t stage) const { return shared_.scales.stages[stage][0]; }

private:
    DG_DEVICE static TileAddress at(TileAddress first, uint32_t stage, int row) {
        return {first.units + stage * uint32_t(sizeof(Stage) / 16) + row * kRowBytes / 16};
    }

    SharedStorage<Config>& shared_;
    const uint32_t stages_;
    const TileAddress a_, b_;
    const bool releases_;
    const RemoteBarrier empty_;  // The first stage's, in the CTA that this lane tells.
    RingCursor ring_;
};

// What a main loop of the standard kernel is made from. Its `run(k_blocks, store_previous)` fills `totals`, and calls
// `store_previous(begin, end)` before it overwrites those steps. With no blocks of K it does only that, and leaves any
// values behind: a second copy of the epilogue would cost more to fetch than it saves. Its member `Short` is the same
// loop for one step of rows.
template <class Config>
struct LoopState {
    using Values = typename Config::Shape::Values;

    StageReader<Config>& reader;
    Values (&totals)[Config::Shape::kSteps];
    Values& partial;  // Only the FP8 loops use this and the next.
    int scale_row;    // Of the thread's first row, in a stage's scales.
};

}  // namespace deep_gemm
