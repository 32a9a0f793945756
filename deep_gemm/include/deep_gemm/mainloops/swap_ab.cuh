// The main loop of a swap-AB tile. Its wgmmas are so short that it simply waits for each stage's.
#pragma once

#include <deep_gemm/tiles/shared.cuh>
#include <deep_gemm/tiles/swap_ab.cuh>

namespace deep_gemm {

// The hook between how weights lie in a stage and what the wgmma takes for its M side. These need no change.
template <class Config>
struct SharedWeights {
    static constexpr bool kInRegisters = false;

    // A math warp makes one at the start of each tile.
    DG_DEVICE SharedWeights(const GemmParams<Config>&, const Tile&, int warp) {}

    // For the loop over so many rows.
    template <int kRows, class Stage>
    DG_DEVICE TileAddress fragments(const Stage*, TileAddress first, int block, int row) const {
        return block_start<typename Config::FormatB, Config::Shape::kColumns>(first, block).plus_rows(row);
    }

    // What a thread's value of a step becomes after the tile's last block.
    DG_DEVICE float finish(int step, int i, float total) const { return total; }
};

template <class Config, class Weights>
class SwapAbLoop {
    using Shape = typename Config::Shape;
    using Values = typename Shape::Values;
    using Stage = typename Config::Loader::Stage;

    static constexpr int kBlocks = Shape::kStageBlocks, kSteps = Shape::kSteps, kTeams = Shape::kTeams;
    static_assert(Config::FormatA::kScaled || kSteps == 1);

public:
    DG_DEVICE SwapAbLoop(const GemmParams<Config>& params, SharedStorage<Config>& shared, int warp, int team = 0)
        : params_(params),
          shared_(shared),
          warp_(warp),
          a_(TileAddress::of(shared.stages()->a)),
          b_(TileAddress::of(shared.stages()->b)),
          ring_{uint32_t(team), 0},
          first_block_(team * kBlocks) {}

    // Puts this team's share of the tile's product in `totals`, or adds it if the scheduler sums its tiles. Rows past
    // the tile's last may keep what they held.
    DG_DEVICE void run(const Tile& tile, Values (&totals)[kSteps]) {
        const Weights weights(params_, tile, warp_);
        run<Config::Scheduler::kRaggedRows ? Shape::kRowUnit : Shape::kRows, Shape::kRows>(tile, weights, totals);
    }

private:
    // Groups differ in height, and time grows with the wgmma's N. So there is a loop for each N, found by bisection.
    template <int kLeast, int kMost>
    DG_DEVICE void run(const Tile& tile, const Weights& weights, Values (&totals)[kSteps]) {
        constexpr int kUnit = Shape::kRowUnit, kMiddle = (kLeast + kMost) / (2 * kUnit) * kUnit;
        if constexpr (kLeast == kMost)
            multiply<kMost>(tile, weights, totals);
        else if (tile.rows <= kMiddle)
            run<kLeast, kMiddle>(tile, weights, totals);
        else
            run<kMiddle + kUnit, kMost>(tile, weights, totals);
    }

    template <int kRows>
    DG_DEVICE void multiply(const Tile& tile, const Weights& weights, Values (&totals)[kSteps]) {
#pragma unroll
        for (int step = 0; step < kSteps && !Config::Scheduler::kSumsTiles; ++step)
#pragma unroll
            for (int i = 0; i < kRows / 2; ++i) totals[step][i] = 0;
        const int k_blocks = tile.k_blocks;
        int block = kTeams > 1 ? first_block_ : 0;
#pragma unroll 1
        for (; block < k_blocks; block += kTeams * kBlocks, advance()) {
            ring_.wait_until_full(shared_.barriers);
            if constexpr (Config::ScaleLoader::kStoresRows) fence_proxy_async();  // Orders them before the wgmmas.
            if (block == 0) Config::ScaleLoader::add_terms(params_, shared_, tile, ring_.stage, warp_, totals);
            if constexpr (Config::FormatA::kScaled)
                multiply_and_promote<kRows>(block, weights, totals);
            else
                multiply_bf16(weights, totals[0]);
        }
        first_block_ = block - round_up<uint32_t>(k_blocks, kBlocks);
#pragma unroll
        for (int step = 0; step < kSteps; ++step)
#pragma unroll
            for (int i = 0; i < kRows / 2; ++i) totals[step][i] = weights.finish(step, i, totals[step][i]);
    }

    template <int kRows>
    DG_DEVICE void multiply_and_promote(int block, const Weights& weights, Values (&totals)[kSteps]) {
        // Blocks whose wgmmas are in flight together, as far as registers allow.
        constexpr int kTogether = kRows > Config::kPairedRows ? 1 : kBlocks * kRows > 128 ? 128 / kRows : kBlocks;
#pragma unroll
        for (int first = 0; first < kBlocks; first += kTogether) {
            typename Config::ScaleLoader::template Factors<kRows> factors[kTogether];
#pragma unroll
            for (int step = 0; step < kSteps; ++step) {
                Accumulator<kRows> partials[kTogether];
#pragma unroll
                for (int i = 0; i < kTogether; ++i) {
                    const auto fragments = fragments_of<kRows>(weights, first + i, step);
                    begin(partials[i], i == 0 || Weights::kInRegisters);
                    partials[i].template multiply<Config::FormatA::kRowBytes, kBlockK>(fragments, rows_of(first + i));
                }
                cute::warpgroup_commit_batch();
#pragma unroll
                for (int i = 0; i < kTogether; ++i)
                    if (step == 0) factors[i].load(params_.geometry, shared_, ring_.stage, block + first + i, warp_);
                finish(step == kSteps - 1 && first + kTogether == kBlocks);
#pragma unroll
                for (int i = 0; i < kTogether; ++i) {
                    partials[i].fence_operand();
#pragma unroll
                    for (int j = 0; j < kRows / 2; ++j)
                        totals[step][j] = factors[i].promote(j, partials[i][j], totals[step][j]);
                }
            }
        }
    }

    DG_DEVICE void advance() {
        kTeams > 1 ? ring_.advance(params_.geometry.stages, kTeams) : ring_.advance(params_.geometry.stages);
    }

    DG_DEVICE void multiply_bf16(const Weights& weights, Values& total) {
        begin(total, true);
#pragma unroll
        for (int i = 0; i < kBlocks; ++i)
            total.multiply_bf16(fragments_of<Shape::kRows>(weights, i, 0), rows_of(i), true);
        cute::warpgroup_commit_batch();
        finish(true);
        total.fence_operand();
    }

    template <int kRows>
    DG_DEVICE auto fragments_of(const Weights& weights, int block, int step) {
        return weights.template fragments<kRows>(shared_.stages() + ring_.stage,
                                                 b_.plus_bytes(ring_.stage * sizeof(Stage)), block,
                                                 Shape::step_column(warp_ / 4, step));
    }

    DG_DEVICE TileAddress rows_of(int block) const {
        return block_start<typename Config::FormatA, Shape::kRows>(a_.plus_bytes(ring_.stage * sizeof(Stage)), block);
    }

    template <class Result>
    DG_DEVICE static void begin(Result& result, bool wrote_registers) {
        if (wrote_registers) result.fence_operand(), cute::warpgroup_arrive();
    }

    DG_DEVICE void finish(bool releases) {
        cute::warpgroup_wait<0>();
        __syncwarp();  // Every lane has read the stage before one releases it.
        if (releases && lane_index() == 0) shared_.barriers[ring_.stage].empty.arrive();
    }

    const GemmParams<Config>& params_;
    SharedStorage<Config>& shared_;
    const int warp_;
    const TileAddress a_, b_;
    RingCursor ring_;
    int first_block_;  // Of this team, in the next tile.
};

}  // namespace deep_gemm
