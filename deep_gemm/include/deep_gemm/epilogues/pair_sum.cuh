// Adds up the halves of K that a cluster of two multiplied, tile after tile, in the first CTA's registers.
#pragma once

#include <deep_gemm/ptx/copy.cuh>

namespace deep_gemm {

// Each math warp of the second CTA sends to the same warp of the first, which says when its inbox is free again.
template <class Shape>
class PairSum {
    static_assert(Shape::kSteps == 1);

public:
    struct Shared {
        float4 inbox[Shape::kMathWarps][Shape::kFragments][32];
        StageBarriers barriers[Shape::kMathWarps];  // The first CTA waits on `full`, and the second on `empty`.

        DG_DEVICE void init() {
#pragma unroll
            for (StageBarriers& pair : barriers) pair.init(1, 1);
        }
    };

    DG_DEVICE PairSum(Shared& shared, int warp) : inbox_(shared.inbox[warp]), barriers_(shared.barriers[warp]) {}

    // Returns whether this CTA has the sum. The peer's barriers must be ready: see `publish_barriers`.
    DG_DEVICE bool add(typename Shape::Values& values) {
        const int lane = lane_index();
        const bool receives = cute::block_rank_in_cluster() == 0;
        if (receives) {
            if (lane == 0) barriers_.full.arrive_expecting(Shape::kFragments * sizeof(*inbox_));
            barriers_.full.wait(phase_);
#pragma unroll
            for (int i = 0; i < Shape::Values::kValues; ++i)
                values[i] += reinterpret_cast<const float*>(inbox_[i / 4] + lane)[i % 4];
            values.fence_operand();
            fence_proxy_async();  // An arrival could overtake those reads.
            __syncwarp();
            if (lane == 0) barriers_.empty.remote(1).arrive();
        } else {
            finish();
#pragma unroll
            for (int i = 0; i < Shape::kFragments; ++i)
                store_to_peer(inbox_[i] + lane, values.fragment(i), barriers_.full, 0);
        }
        phase_ ^= 1;
        return receives;
    }

    // The second CTA must exist until the first has arrived on its barrier.
    DG_DEVICE void finish() {
        if (cute::block_rank_in_cluster() == 1) barriers_.empty.wait(phase_ ^ 1);
    }

private:
    float4 (*const inbox_)[32];
    StageBarriers& barriers_;
    uint32_t phase_ = 0;
};

}  // namespace deep_gemm
