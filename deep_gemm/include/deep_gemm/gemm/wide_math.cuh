// The wide kernel's main loop, which each math warpgroup runs on its own slabs.
#pragma once

#include <deep_gemm/epilogues/output.cuh>
#include <deep_gemm/gemm/promotion.cuh>

namespace deep_gemm {

template <class Config>
class WideMath {
    using Shape = WideShape<Config>;
    using Values = typename Shape::Values;
    using Epilogue = typename Config::Epilogue;
    template <int kRowSteps>
    using Promotion =
        cute::conditional_t<Config::kColumnScales, ColumnPromotion<Config, kRowSteps>, BlockPromotion<Config, kRowSteps>>;

    static constexpr int kPartials = Config::kPartials;

public:
    DG_DEVICE WideMath(const Operands& operands, const Teamwork& team, const Output& output, WideShared<Config>& shared,
                       int warp)
        : shared_(shared),
          epilogue_(output, shared.epilogue, warp, team.along_k),
          stages_(operands.stages),
          warp_(warp),
          a_(TileAddress::of(shared.tiles()->a[warp / 4 * kSlabRows])),
          b_(TileAddress::of(shared.tiles()->b)),
          releases_(lane_index() < team.sharers()),
          empty_(shared.barriers->empty.twin(team.sharers() > 1 ? lane_index() % 2 : cute::block_rank_in_cluster())) {}

    DG_DEVICE void run() {
        wait_for_previous_grid();
        for (;; ++index_) {
            const Tile& tile = shared_.queue.wait(index_);
            const int rows = uniform(tile.rows),
                      k_blocks = Config::kKBlocks ? Config::kKBlocks : uniform(tile.k_blocks);
            const int first_row = Shape::slab_row(warp_ / 4, 0);
            scale_row_ = first_row + warp_ % 4 * kWarpRows + lane_index() / 4;
            if constexpr (Config::Scheduler::kRaggedRows) scale_row_ += tile.row % 4;

            if (rows > first_row && k_blocks > 0) {
                // Groups end anywhere, so there it pays to have a main loop for half-height tiles as well.
                constexpr bool kMayBeShort = Config::Scheduler::kRaggedRows && Shape::kRowSteps > 1;
                if (kMayBeShort && rows <= Shape::slab_row(warp_ / 4, 1))
                    multiply_tile<1>(k_blocks);
                else
                    multiply_tile<Shape::kRowSteps>(k_blocks);
                continue;
            }
            if (index_ > 0) store_previous(0, Shape::kSteps);
            if (rows == Tile::kNoMore) break;
            skip_tile(k_blocks);
        }
        epilogue_.finish();
    }

private:
    template <int kLiveRowSteps>
    DG_DEVICE void multiply_tile(int k_blocks) {
        multiply_blocks<kLiveRowSteps, 1, true>();
        multiply_rest<kLiveRowSteps, Config::kUnroll>(k_blocks - 1);
    }

    template <int kLiveRowSteps, int kBlocks>
    DG_DEVICE void multiply_rest(int k_blocks) {
#pragma unroll 1
        for (; k_blocks >= kBlocks; k_blocks -= kBlocks) multiply_blocks<kLiveRowSteps, kBlocks, false>();
        if constexpr (kBlocks > 1) multiply_rest<kLiveRowSteps, kBlocks / 2>(k_blocks);
    }

    // With two partials, each step is promoted while the next one's MMA runs. With one, other warpgroups fill the gap.
    template <int kLiveRowSteps, int kBlocks, bool kFirst>
    DG_DEVICE void multiply_blocks() {
        constexpr int kSteps = kLiveRowSteps * Shape::kColumnSteps, kLag = kPartials - 1, kCount = kBlocks * kSteps;
        constexpr bool kScalesFirst = kPartials == 1 && !Config::kColumnScales, kLate = Promotion<1>::kReadsStageLate;
        static_assert(kSteps == Shape::kSteps || Shape::kColumnSteps == 1);
        Values partials[kPartials];
        Promotion<kLiveRowSteps> promotions[kBlocks];
        uint32_t stages[kBlocks];
#pragma unroll
        for (int i = 0; i < kCount + kLag; ++i) {
            if (i < kCount) {
                const int block = i / kSteps, step = i % kSteps;
                if (step == 0) ring_.wait_until_full(shared_.barriers), stages[block] = ring_.stage;
                if (step == 0 && kScalesFirst) promotions[block].load(shared_.scales[ring_.stage], scale_row_);
                start_mma(step, partials[i % kPartials]);
                if (step == 0 && !kScalesFirst) promotions[block].load(shared_.scales[ring_.stage], scale_row_);
                if (step == kSteps - 1) ring_.advance(stages_);
                // The previous tile leaves in the shadow of this one's first MMAs.
                if (kFirst && !Epilogue::kSplitsK && index_ > 0)
                    store_previous(step, step == kSteps - 1 ? Shape::kSteps : step + 1);
            }
            if (i >= kLag) {
                const int block = (i - kLag) / kSteps, step = (i - kLag) % kSteps;
                Values& partial = partials[(i - kLag) % kPartials];
                i < kCount ? cute::warpgroup_wait<kLag>() : cute::warpgroup_wait<0>();
                partial.pin();
                if (step == kSteps - 1 && !kLate) release(stages[block]);
                promotions[block].template promote<kFirst>(step, totals_[step], partial);
                if (step == kSteps - 1 && kLate) release(stages[block]);
            }
        }
    }

    DG_DEVICE void start_mma(int step, Values& partial) {
        const uint32_t stage_row = ring_.stage * (Shape::kRows + Shape::kColumns);
        partial.pin();
        cute::warpgroup_arrive();
        partial.multiply(a_.plus_rows(stage_row + Shape::slab_row(0, step)),
                         b_.plus_rows(stage_row + Shape::step_column(step)));
        cute::warpgroup_commit_batch();
    }

    // A warpgroup with no rows in this tile still hands back its stages. With no K at all, the product is zero.
    DG_DEVICE void skip_tile(int k_blocks) {
#pragma unroll 1
        for (int block = 0; block < k_blocks; ++block, ring_.advance(stages_)) {
            ring_.wait_until_full(shared_.barriers);
            release(ring_.stage);
        }
#pragma unroll
        for (int step = 0; step < Shape::kSteps; ++step) totals_[step] = {};
    }

    // Tells each CTA that writes into the stage that this warp has read all of it.
    DG_DEVICE void release(uint32_t stage) {
        __syncwarp();
        if (releases_) empty_.plus_bytes(stage * sizeof(StageBarriers)).arrive();
    }

    DG_DEVICE void store_previous(int begin, int end) {
#pragma unroll
        for (int step = 0; step < Shape::kSteps; ++step)
            if (step >= begin && step < end) epilogue_.store(shared_.queue[index_ - 1], step, totals_[step]);
        if (end == Shape::kSteps) shared_.queue.release_as_warp(index_ - 1);
    }

    WideShared<Config>& shared_;
    Epilogue epilogue_;
    const uint32_t stages_;
    const int warp_;
    const TileAddress a_, b_;
    const bool releases_;
    const PeerBarrier empty_;  // The first stage's, in the CTA that this lane tells.

    RingCursor ring_;
    uint32_t index_ = 0;  // Of the tile in hand.
    int scale_row_;
    Values totals_[Shape::kSteps];
};

}  // namespace deep_gemm
