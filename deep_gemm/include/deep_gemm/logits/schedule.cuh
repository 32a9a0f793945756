// Gives every CTA the same amount of work, whatever the ranges, with no help from the host or from another kernel.
//
// The blocks' tiles are laid end to end, and that line is cut into equal shares. Each CTA measures the line for itself.
#pragma once

#include <deep_gemm/logits/shape.cuh>

namespace deep_gemm::logits {

template <class Config>
class Schedule {
    using S = Shape<Config>;
    using Params = Problem<typename Config::Keys>;

    static constexpr int kSetupCost = 2;  // Of starting on a block, in tiles.

public:
    // Each warp of the CTA calls this for its own stretch of blocks.
    DG_DEVICE static int measure(const Params& params, int warp) {
        const int stretch = blocks_per_warp(params), end = min((warp + 1) * stretch, params.blocks);
        int sum = 0;
#pragma unroll 1
        for (int block = warp * stretch + lane_index(); block < end; block += 32) sum += cost(span_of(params, block));
        return __reduce_add_sync(kAllLanes, sum);
    }

    // One whole warp calls `visit(block, tiles)` for each block that has tiles in this CTA's share.
    template <class Visit>
    DG_DEVICE static void for_each_job(const Params& params, const int* warp_costs, Visit visit) {
        const int lane = lane_index(), warp_cost = lane < S::kWarps ? warp_costs[lane] : 0;
        const uint32_t total = __reduce_add_sync(kAllLanes, warp_cost), share = total / gridDim.x;
        const auto cut = [&](uint32_t cta) { return int(cta * share + min(cta, total - share * gridDim.x)); };
        const int begin = cut(blockIdx.x), end = cut(blockIdx.x + 1);

        const bool is_before = warp_running_sum(warp_cost) <= begin;
        int base = __popc(__ballot_sync(kAllLanes, is_before)) * blocks_per_warp(params);
        int position = __reduce_add_sync(kAllLanes, is_before ? warp_cost : 0);
#pragma unroll 1
        for (; position < end && base < params.blocks; base += 32) {
            const Span span = base + lane < params.blocks ? span_of(params, base + lane) : Span{};
            const int span_end = position + warp_running_sum(cost(span));
            const Span own{max(span.first, span.end - (span_end - begin)), span.end - max(span_end - end, 0)};
            position = __shfl_sync(kAllLanes, span_end, 31);
#pragma unroll 1
            for (uint32_t lanes = __ballot_sync(kAllLanes, own.first < own.end); lanes; lanes &= lanes - 1) {
                const int owner = __ffs(lanes) - 1;
                visit(base + owner, {__shfl_sync(kAllLanes, own.first, owner), __shfl_sync(kAllLanes, own.end, owner)});
            }
        }
    }

private:
    DG_DEVICE static int blocks_per_warp(const Params& params) { return ceil_div(params.blocks, 32 * S::kWarps) * 32; }

    DG_DEVICE static int cost(Span span) { return span.first < span.end ? kSetupCost + span.end - span.first : 0; }

    // From the first to the last tile that any row of the block sees.
    DG_DEVICE static Span span_of(const Params& params, int block) {
        const int last_row = params.live_rows(block) - 1;
        uint32_t begin = ~0u, end = 0;
#pragma unroll
        for (int row = 0; row < S::kBlockRows; ++row) {
            // Repeating the last row, rather than branching, lets all the loads fly at once.
            const Range range = params.range(block, min(row, last_row));
            begin = min(begin, range.end ? range.begin : ~0u), end = max(end, range.end);
        }
        return {int(begin / kTileKeys), int(ceil_div<uint32_t>(end, kTileKeys))};
    }
};

}  // namespace deep_gemm::logits
