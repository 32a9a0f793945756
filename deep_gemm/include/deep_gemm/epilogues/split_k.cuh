// The epilogue of any kernel when a cluster, perhaps of one CTA, divides a tile's K.
#pragma once

#include <deep_gemm/epilogues/cluster_sum.cuh>
#include <deep_gemm/epilogues/linear.cuh>

namespace deep_gemm {

template <class Config>
class SplitKEpilogue : public LinearEpilogue<Config> {
    using Shape = typename Config::Shape;

    static constexpr int kWarpFragments = Shape::kSteps * Shape::kFragments;

    using Sum = ClusterSum<Shape::kMathWarps, kWarpFragments>;

public:
    static constexpr bool kSplitK = true;

    struct Params {
        LinearOutput output;
    };

    using Shared = typename Sum::Shared;

    DG_DEVICE static void init(Shared& shared, const ClusterShape& cluster) { shared.init(cluster.k); }

    DG_DEVICE SplitKEpilogue(const Params& params, const Geometry& geometry, Shared& shared, int warp)
        : output_(params.output),
          sum_(shared, warp, geometry.cluster.k),
          plain_(uniform<int>(output_.is_plain() && output_.terms.are_trivial<Config>())) {}

    // Every math warp calls this, even if its own rows are dead: it sums for the others.
    DG_DEVICE void store(const Tile& tile, int step, typename Shape::Values (&totals)[Shape::kSteps]) {
        sum_.template push<Shape::kFragments>([&](int index) { return Shape::fragment(totals[step], index); });
        if (step < Shape::kSteps - 1) return;
        plain_ ? write<true>(tile) : write<false>(tile);
    }

private:
    template <bool kPlain>
    DG_DEVICE void write(Tile tile) {
        constexpr int kBatch = !kPlain ? 1 : kWarpFragments < 4 ? kWarpFragments : 4;
        const auto finish = [&, alpha = output_.terms.alpha](float4 x, int column) {
            return kPlain ? float4{alpha * x.x, alpha * x.y, alpha * x.z, alpha * x.w}
                          : output_.terms.apply<Config>(x, tile.b_batch, column);
        };
        sum_.template for_each_sum<kBatch>([&](int warp, uint32_t index, float4 x) {
            const int step = index / Shape::kFragments;
            output_.write_fragment<Shape, kPlain>(tile, warp, lane_index(), step, index % Shape::kFragments, x, finish);
        });
    }

    const LinearOutput& output_;
    Sum sum_;
    const int plain_;  // In this form, its path comes first in the code and is fetched in time.
};

}  // namespace deep_gemm
