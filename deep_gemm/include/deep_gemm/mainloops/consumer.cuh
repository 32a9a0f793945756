// What a math warpgroup of the standard kernel does: tile after tile, multiply its own rows and store them.
#pragma once

#include <deep_gemm/mainloops/stage_reader.cuh>

namespace deep_gemm {

template <class Config>
class Consumer {
    using Shape = typename Config::Shape;
    using Epilogue = typename Config::Epilogue;

    // Groups end anywhere, so there it pays to have a main loop for half-height tiles as well.
    static constexpr bool kMayBeShort = Config::Scheduler::kRaggedRows && Shape::kRowSteps > 1;
    static_assert(!kMayBeShort || Shape::kColumnSteps == 1);

    // A tile is stored under the next one's first wgmma, if there are registers for both.
    static constexpr bool kIsCrowded =
        Config::Expander::kWarps && Shape::kSteps > 1 && (!kMayBeShort || Epilogue::kGated);
    static constexpr bool kStoresLate = !Epilogue::kSplitK && !kIsCrowded;

public:
    DG_DEVICE Consumer(const GemmParams<Config>& params, SharedStorage<Config>& shared, int warp)
        : queue_(shared.queue),
          expander_(shared.expander),
          reader_(params.geometry, shared, warp / 4),
          epilogue_(params.epilogue, params.geometry, shared.epilogue, warp),
          warp_(warp) {
        // Or the ptxas of CUDA 12.8 serialises the BF16 wgmmas.
#pragma unroll
        for (int step = 0; step < Shape::kSteps && !Config::FormatA::kScaled; ++step) totals_[step] = {};
    }

    DG_DEVICE void run() {
        wait_for_previous_grid();
        for (;; ++index_) {
            const Tile& tile = queue_.wait(index_);
            const int rows = uniform(tile.rows), k_blocks = uniform(tile.k_blocks);
            const int own_blocks = rows > Shape::step_row(warp_ / 4, 0) ? k_blocks : 0;
            if (kMayBeShort && rows <= Shape::step_row(warp_ / 4, 1))
                multiply<typename Config::MainLoop::Short>(tile, own_blocks);
            else
                multiply<typename Config::MainLoop>(tile, own_blocks);
            if (rows == Tile::kNoMore) break;
            if (own_blocks == 0)
                skip(tile, k_blocks);
            else
                Config::Expander::finish(expander_, index_, totals_);
            if constexpr (Epilogue::kSplitK) return store(tile, 0, Shape::kSteps);
            if constexpr (!kStoresLate) {
                store(tile, 0, Shape::kSteps);
                queue_.release(index_);
                partial_ = {};  // So that the epilogue may use its registers.
            }
        }
        epilogue_.finish();
    }

private:
    template <class Loop>
    DG_DEVICE void multiply(const Tile& tile, int k_blocks) {
        int scale_row = Shape::step_row(warp_ / 4, 0) + warp_ % 4 * kWarpRows + fresh_lane_index() / 4;
        if constexpr (Config::FormatA::kScaled) scale_row += Config::ScaleLoader::first_row(tile);
        Loop{{reader_, totals_, partial_, scale_row}}.run(k_blocks, [&](int begin, int end) {
            if constexpr (kStoresLate) store_previous(begin, end);
        });
    }

    // A warpgroup with no rows in this tile still hands back its stages. With no K at all, the product is zero.
    DG_DEVICE void skip(const Tile& tile, int k_blocks) {
        const bool invalid = Config::Scheduler::kGroupsAlongK && tile.k_begin == Tile::kInvalidK;
#pragma unroll
        for (int step = 0; step < Shape::kSteps; ++step) {
#pragma unroll
            for (float& value : totals_[step].values) value = __uint_as_float(invalid ? 0x7fffffff : 0);
            totals_[step].fence_operand();
        }
#pragma unroll 1
        for (int block = 0; block < k_blocks; ++block) reader_.release(reader_.acquire());
    }

    DG_DEVICE void store_previous(int begin, int end) {
        if (index_ == 0) return;
        store(queue_[index_ - 1], begin, end);
        if (end == Shape::kSteps) queue_.release(index_ - 1);
    }

    DG_DEVICE void store(const Tile& tile, int begin, int end) {
#pragma unroll
        for (int step = 0; step < Shape::kSteps; ++step)
            if (step >= begin && step < end) epilogue_.store(tile, step, totals_);
    }

    TileQueue& queue_;
    const typename Config::Expander::Shared& expander_;
    StageReader<Config> reader_;
    Epilogue epilogue_;
    const int warp_;
    uint32_t index_ = 0;  // Of the tile in hand.
    typename Shape::Values totals_[Shape::kSteps];
    // Not local to the loops, which may leave it unset: ptxas would then reserve it twice, and spill.
    typename Shape::Values partial_{};
};

}  // namespace deep_gemm
