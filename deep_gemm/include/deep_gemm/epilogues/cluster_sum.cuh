// Adds up the partial tiles of a split-K cluster, always in rank order, with no scratch memory and no atomics.
#pragma once

#include <deep_gemm/ptx/copy.cuh>

namespace deep_gemm {

// A fragment is one float4 from each lane of a warp. Each CTA owns an equal run of the tile's fragments. The others
// push theirs straight from registers into its shared memory, so nobody reads a peer and no CTA waits to leave.
// It serves one tile in a CTA's life.
template <int kWarps, int kFragmentsPerWarp>
class ClusterSum {
    static constexpr int kFragments = kWarps * kFragmentsPerWarp, kMaxSplits = 8;

    DG_DEVICE static int share(uint32_t splits) { return ceil_div<uint32_t>(kFragments, splits); }

    DG_DEVICE static int owned(int share) {
        return min(max(kFragments - int(cute::block_rank_in_cluster()) * share, 0), share);
    }

public:
    struct Shared {
        float4 inbox[kFragments + kMaxSplits - 1][32];  // By fragment, then by sender.
        Barrier arrived;                                // Counts the peers' bytes, and this CTA's own warps.

        DG_DEVICE void init(int splits) {
            arrived.init(1 + kWarps);
            if (splits > 1) arrived.arrive_expecting(owned(share(splits)) * (splits - 1) * sizeof(inbox[0]));
        }
    };

    DG_DEVICE ClusterSum(Shared& shared, int warp, int splits)
        : shared_(shared), warp_(warp), splits_(splits), share_(share(splits)) {
        owner_ = uint32_t(warp * kFragmentsPerWarp) / share_;
        slot_ = warp * kFragmentsPerWarp - owner_ * share_;
    }

    // Sends this warp's next `kCount` fragments. The peers' barriers must be ready: see `publish_barriers`.
    template <int kCount, class Fragment>
    DG_DEVICE void push(Fragment fragment) {
        const int rank = cute::block_rank_in_cluster();
#pragma unroll
        for (int i = 0; i < kCount; ++i) {
            float4* to = &shared_.inbox[slot_ * splits_ + rank][lane_index()];
            if (owner_ == rank)  // A store through the cluster is as slow to this CTA as to any other.
                *to = fragment(i);
            else
                store_to_peer(to, fragment(i), shared_.arrived, owner_);
            if (++slot_ == share_) slot_ = 0, ++owner_;
        }
    }

    // Calls `visit(warp, index, sum)` for this warp's part of the fragments that the CTA owns. A batch overlaps their
    // latencies, and may visit the last fragment more than once. Without peers, a thread reads back its own writes.
    template <int kBatch = 1, class Visit>
    DG_DEVICE void for_each_sum(Visit visit) {
        const int each = ceil_div(share_, kWarps), end = min((warp_ + 1) * each, owned(share_));
        if (splits_ > 1) {
            __syncwarp();
            if (lane_index() == 0) shared_.arrived.arrive();
            shared_.arrived.wait(0);
        }
#pragma unroll 1
        for (int first = warp_ * each; first < end; first += kBatch) {
            const auto received = [&](int i, int split) {
                return shared_.inbox[min(first + i, end - 1) * splits_ + split][lane_index()];
            };
            float4 sums[kBatch];
#pragma unroll
            for (int i = 0; i < kBatch; ++i) sums[i] = received(i, 0);
#pragma unroll(kBatch == 1 ? 4 : 1)
            for (int split = 1; split < splits_; ++split)
#pragma unroll
                for (int i = 0; i < kBatch; ++i) sums[i] = add_rounded(sums[i], received(i, split));
#pragma unroll
            for (int i = 0; i < kBatch; ++i) {
                const uint32_t fragment = cute::block_rank_in_cluster() * share_ + min(first + i, end - 1);
                visit(fragment / kFragmentsPerWarp, fragment % kFragmentsPerWarp, sums[i]);
            }
        }
    }

private:
    Shared& shared_;
    int warp_, splits_, share_, owner_, slot_;
};

}  // namespace deep_gemm
