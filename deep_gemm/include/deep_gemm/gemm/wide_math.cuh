// What a math warpgroup of the wide kernel does: tile after tile, multiply its own slabs and store them.
#pragma once

#include <deep_gemm/epilogues/output.cuh>
#include <deep_gemm/gemm/main_loops.cuh>

namespace deep_gemm {

template <class Config>
class WideMath {
    using Shape = WideShape<Config>;
    using Epilogue = typename Config::Epilogue;
    template <int kRowSteps>
    using Fp8Loop = cute::conditional_t<Config::kPartials == 2, OverlappedLoop<Config>, ScaledLoop<Config, kRowSteps>>;
    template <int kRowSteps>
    using Loop = cute::conditional_t<Shape::kScaled, Fp8Loop<kRowSteps>, PlainLoop<Config, kRowSteps>>;

    // Groups end anywhere, so there it pays to have a main loop for half-height tiles as well.
    static constexpr bool kRagged = Config::Scheduler::kRaggedRows, kMayBeShort = kRagged && Shape::kRowSteps > 1;
    static_assert(!kMayBeShort || Shape::kColumnSteps == 1);

public:
    DG_DEVICE WideMath(const Operands& operands, const Teamwork& team, const Output& output, WideShared<Config>& shared,
                       int warp)
        : queue_(shared.queue),
          reader_(shared, operands.stages, team, warp / 4),
          epilogue_(output, shared.epilogue, warp, team.along_k),
          warp_(warp) {}

    DG_DEVICE void run() {
        wait_for_previous_grid();
        for (;; ++index_) {
            const Tile& tile = queue_.wait(index_);
            const int rows = uniform(tile.rows), k_blocks = uniform(tile.k_blocks);
            const int own_blocks = rows > Shape::slab_row(warp_ / 4, 0) ? k_blocks : 0;
            if (kMayBeShort && rows <= Shape::slab_row(warp_ / 4, 1))
                multiply<1>(tile, own_blocks);
            else
                multiply<Shape::kRowSteps>(tile, own_blocks);
            if (rows == Tile::kNoMore) break;
            if (own_blocks == 0) skip(k_blocks);
            if constexpr (Epilogue::kSingleTile) return store(tile, 0, Shape::kSteps);
        }
        epilogue_.finish();
    }

private:
    template <int kRowSteps>
    DG_DEVICE void multiply(const Tile& tile, int k_blocks) {
        const int row = Shape::slab_row(warp_ / 4, 0) + warp_ % 4 * kWarpRows + lane_index() / 4;
        Loop<kRowSteps>{reader_, totals_, partial_, row + (kRagged ? tile.row % 4 : 0)}.run(
            k_blocks, [&](int begin, int end) {
                if constexpr (!Epilogue::kSingleTile) store_previous(begin, end);
            });
    }

    // A warpgroup with no rows in this tile still hands back its stages. With no K at all, the product is zero.
    DG_DEVICE void skip(int k_blocks) {
#pragma unroll
        for (int step = 0; step < Shape::kSteps; ++step) totals_[step] = {}, totals_[step].pin();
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
    StageReader<Config> reader_;
    Epilogue epilogue_;
    const int warp_;
    uint32_t index_ = 0;  // Of the tile in hand.
    typename Shape::Values totals_[Shape::kSteps];
    // Not local to the loops, which may leave it unset: ptxas would then reserve it twice, and spill.
    typename Shape::Values partial_{};
};

}  // namespace deep_gemm
