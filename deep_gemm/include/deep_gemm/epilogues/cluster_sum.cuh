// Adds up the partial tiles of CTAs that divided K, always in rank order, with no scratch memory and no atomics.
#pragma once

#include <deep_gemm/epilogues/output.cuh>

namespace deep_gemm {

// A fragment is one float4 from each lane of a warp. Each CTA owns an equal run of the tile's fragments. The others
// push theirs straight from registers into its shared memory, so nobody reads a peer and no CTA waits to leave.
// It serves one tile in a CTA's life.
template <int kWarps, int kFragmentsPerWarp>
class ClusterSum {
    static constexpr int kFragments = kWarps * kFragmentsPerWarp, kMaxParts = 8;

    DG_DEVICE static int share(uint32_t parts) { return ceil_div<uint32_t>(kFragments, parts); }

    DG_DEVICE static int owned(int share) {
        return min(max(kFragments - int(cute::block_rank_in_cluster()) * share, 0), share);
    }

public:
    struct Shared {
        float4 inbox[kFragments + kMaxParts - 1][32];  // By fragment, then by sender.
        Barrier arrived;                               // Counts the peers' bytes, and this CTA's own warps.

        DG_DEVICE void init(int parts) {
            arrived.init(1 + kWarps);
            if (parts > 1) arrived.arrive_expecting(owned(share(parts)) * (parts - 1) * sizeof(inbox[0]));
        }
    };

    DG_DEVICE ClusterSum(Shared& shared, int warp, int parts)
        : shared_(shared), warp_(warp), parts_(parts), share_(share(parts)) {
        owner_ = uint32_t(warp * kFragmentsPerWarp) / share_;
        slot_ = warp * kFragmentsPerWarp - owner_ * share_;
    }

    // Sends this warp's next fragments. The peers' barriers must be ready: see `publish_barriers`.
    template <class Values>
    DG_DEVICE void push(const Values& values) {
        const int rank = cute::block_rank_in_cluster();
#pragma unroll
        for (int i = 0; i < Values::kValues / 4; ++i) {
            float4* to = &shared_.inbox[slot_ * parts_ + rank][lane_index()];
            if (owner_ == rank)  // A store through the cluster is as slow to this CTA as to any other.
                *to = values.fragment(i);
            else
                store_to_peer(to, values.fragment(i), shared_.arrived, owner_);
            if (++slot_ == share_) slot_ = 0, ++owner_;
        }
    }

    // Calls `visit(warp, index, sum)` for this warp's part of the fragments that the CTA owns. A batch overlaps their
    // latencies, and may visit the last fragment more than once. Without peers, a thread reads back its own writes.
    template <int kBatch = 1, class Visit>
    DG_DEVICE void for_each_sum(Visit visit) {
        const int each = ceil_div(share_, kWarps), end = min((warp_ + 1) * each, owned(share_));
        if (parts_ > 1) {
            __syncwarp();
            if (lane_index() == 0) shared_.arrived.arrive();
            shared_.arrived.wait(0);
        }
#pragma unroll 1
        for (int first = warp_ * each; first < end; first += kBatch) {
            const auto received = [&](int i, int part) {
                return shared_.inbox[min(first + i, end - 1) * parts_ + part][lane_index()];
            };
            float4 sums[kBatch];
#pragma unroll
            for (int i = 0; i < kBatch; ++i) sums[i] = received(i, 0);
#pragma unroll(kBatch == 1 ? 4 : 1)
            for (int part = 1; part < parts_; ++part)
#pragma unroll
                for (int i = 0; i < kBatch; ++i) sums[i] = add_rounded(sums[i], received(i, part));
#pragma unroll
            for (int i = 0; i < kBatch; ++i) {
                const uint32_t fragment = cute::block_rank_in_cluster() * share_ + min(first + i, end - 1);
                visit(fragment / kFragmentsPerWarp, fragment % kFragmentsPerWarp, sums[i]);
            }
        }
    }

    // As `for_each_sum`, but `visit` also gets a `write(batch, row, column, values, live)` for four columns.
    // Nothing hides the time that this takes, so the usual output has a short path of its own.
    template <class Visit>
    DG_DEVICE void write(const Output& output, Visit visit) {
        const auto with = [&](auto writer) {
            return [=](int warp, int index, float4 sum) { visit(warp, index, sum, writer); };
        };
        if (output.is_plain()) {
            for_each_sum<(kFragmentsPerWarp < 4 ? kFragmentsPerWarp : 4)>(
                with([&](int batch, int row, int column, float4 x, bool live) {
                    output.write_plain(batch, row, column, x, live);
                }));
        } else {
            for_each_sum(with([&](int batch, int row, int column, float4 x, bool live) {
                if (live) output.write(batch, row, column, output.scale_and_bias(column, x));
            }));
        }
    }

private:
    Shared& shared_;
    int warp_, parts_, share_, owner_, slot_;
};

// Lanes `distance` apart trade so that the lower ends with both their `x`, and the upper with both their `y`.
DG_DEVICE void transpose_pair(float& x, float& y, int distance) {
    const bool upper = lane_index() & distance;
    const float received = __shfl_xor_sync(kAllLanes, upper ? x : y, distance);
    x = upper ? received : x;
    y = upper ? y : received;
}

}  // namespace deep_gemm
