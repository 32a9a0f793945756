// Two CTAs that each hold half of a block of scales agree on each row's largest magnitude, tile after tile.
#pragma once

#include <deep_gemm/ptx/copy.cuh>
#include <deep_gemm/quantize/elements.cuh>

namespace deep_gemm {

// Each math warp trades with the same warp of its peer. Neither can be more than one trade ahead, so two inboxes do.
template <int kWarps>
class PairMaxima {
    struct Inbox {
        float4 values[8];
        Barrier arrived;
    };

public:
    struct Shared {
        Inbox inboxes[kWarps][2];

        DG_DEVICE void init() {
#pragma unroll
            for (int i = 0; i < 2 * kWarps; ++i) inboxes[i / 2][i % 2].arrived.init(1);
        }
    };

    // Four neighbouring lanes have the same values. The peer's barriers must be ready: see `publish_barriers`.
    DG_DEVICE void combine(Shared& shared, int warp, int lane, float (&own)[2][2]) {
        Inbox& inbox = shared.inboxes[warp][trades_ % 2];
        if (lane == 0) inbox.arrived.arrive_expecting(sizeof(inbox.values));
        __syncwarp();  // Every lane has used the last trade's values before the peer learns that it may send more.
        if (lane % 4 == 0)
            store_to_peer(inbox.values + lane / 4, {own[0][0], own[0][1], own[1][0], own[1][1]}, inbox.arrived,
                          cute::block_rank_in_cluster() ^ 1);
        inbox.arrived.wait(trades_++ / 2 % 2);
        const float4 x = inbox.values[lane / 4];
        const float other[] = {x.x, x.y, x.z, x.w};
#pragma unroll
        for (int i = 0; i < 4; ++i) own[i / 2][i % 2] = quantize::max_magnitude(own[i / 2][i % 2], other[i]);
    }

private:
    uint32_t trades_ = 0;
};

}  // namespace deep_gemm
