// The main loop of a math warpgroup. While it sums one tile's products, the other warpgroups use the tensor cores.
#pragma once

#include <deep_gemm/logits/head_sums.cuh>
#include <deep_gemm/logits/shape.cuh>

namespace deep_gemm::logits {

template <class Config>
class Math {
    using S = Shape<Config>;
    using Sums = HeadSums<Config::kRows, Config::kHeads>;

    static constexpr int kTeams = Config::kTeams;

public:
    DG_DEVICE Math(const Output& output, Shared<Config>& shared, int warp)
        : output_(output),
          shared_(shared),
          team_(kTeams > 1 ? warp / 4 / Config::kTeamSize : 0),
          member_(warp / 4 % Config::kTeamSize),
          key_(warp % 4 * kWarpRows + Sums::first_result_key()),
          tiles_to_skip_(team_) {}

    DG_DEVICE void run() {
        for (RingCursor ring;; ring.advance(S::kQueryStages)) {
            ring.wait_until_full(shared_.query_barriers);
            const Span tiles = shared_.jobs[ring.stage].tiles;
            if (uniform(tiles.end) == 0) return;
            run_job(ring.stage, uniform(tiles.first), uniform(tiles.end));
            release(shared_.query_barriers[ring.stage]);
        }
    }

private:
    DG_DEVICE void run_job(int query_stage, int first_tile, int end_tile) {
        const auto& job = shared_.jobs[query_stage];
        const int row = member_ * Config::kRows + Sums::result_row();
        const Range range = job.ranges[row];
        uint8_t* const first_logit = output_.at(job.first_row + row, range.begin - range.origin);
        const TileAddress keys = TileAddress::of(shared_.keys);
        const TileAddress queries = TileAddress::of(shared_.queries[query_stage][member_]);

        Sums sums(shared_.weights[query_stage][member_]);
        float scales[Sums::kResults] = {};
        int place = -kTileKeys;  // In the range, of the first key that `sums` is for. At first there is none.
        const auto store = [&] {
            sums.add_across_quad();
#pragma unroll
            for (int i = 0; i < Sums::kResults; ++i)
                output_.store(first_logit, place + 8 * i, range.end - range.begin, sums.result(i) * scales[i]);
        };

        int tile = first_tile + tiles_to_skip_;
        if (tile < end_tile) wait_for_keys();
#pragma unroll 1
        for (; tile < end_tile; tile += kTeams) {
            const uint32_t stage = key_stage();
            Accumulator<S::kColumns> products;
            products.fence_operand();
            cute::warpgroup_arrive();
            products.template multiply<Config::kHeadDim>(keys.plus_bytes(stage * sizeof(shared_.keys[0])), queries);
            cute::warpgroup_commit_batch();

            // In the MMAs' shadow, wait for the next tile and store the previous one. The wait comes first, because
            // its branch stops ptxas from moving the store's shuffles in between the MMAs.
            ring_.advance(Config::kStages / kTeams);
            if (tile + kTeams < end_tile) wait_for_keys();
            store();
            place = tile * kTileKeys + (key_ - range.begin);
#pragma unroll
            for (int i = 0; i < Sums::kResults; ++i) scales[i] = shared_.scales[stage][key_ + 8 * i];

            cute::warpgroup_wait<0>();
            products.fence_operand();
            release(shared_.key_barriers[stage]);
            sums.add_own_heads(products);
        }
        store();
        if (kTeams > 1) tiles_to_skip_ = tile - end_tile;
    }

    DG_DEVICE uint32_t key_stage() const { return ring_.stage * kTeams + team_; }
    DG_DEVICE void wait_for_keys() { shared_.key_barriers[key_stage()].full.wait(ring_.phase); }

    // Tells the loader that this warp has read all of the stage.
    DG_DEVICE static void release(StageBarriers& barriers) {
        __syncwarp();
        if (cute::elect_one_sync()) barriers.empty.arrive();
    }

    const Output& output_;
    Shared<Config>& shared_;
    const int team_, member_;
    const int key_;  // Within a tile, of this lane's first result.

    RingCursor ring_;    // Over this team's stages.
    int tiles_to_skip_;  // The teams' turns run on from one job into the next.
};

}  // namespace deep_gemm::logits
