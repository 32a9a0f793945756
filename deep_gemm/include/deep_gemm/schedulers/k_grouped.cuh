// Groups along K, each with its own output matrix: the weight gradients of experts.
#pragma once

#include <deep_gemm/schedulers/dense.cuh>
#include <deep_gemm/schedulers/extents.cuh>

namespace deep_gemm {

// Visits each group with the scale blocks it owns, `visit(extent, first_block, blocks)`. A group starts a new block.
// A whole warp runs this, and `visit` gets a different group in each lane.
template <class Visit>
DG_DEVICE void for_each_k_group(const GroupLayout& layout, int block_k, int total_blocks, Visit visit) {
    int blocks_before = 0;
    Extent extent;
    for (ExtentWalk walk(layout); walk.next(extent);) {
        const int blocks = ceil_div<uint32_t>(extent.size(), block_k), end = blocks_before + warp_running_sum(blocks);
        blocks_before = __shfl_sync(kAllLanes, end, 31);
        const int first = min(end - blocks, total_blocks);
        visit(extent, first, min(end, total_blocks) - first);
    }
}

// Every group has the same grid of tiles, and a cluster takes its tiles from one group.
struct KGroupedScheduler : SchedulerDefaults {
    static constexpr bool kMapsPerGroup = true;

    struct Params {
        GroupLayout layout;
        const TensorMap* maps;  // Null, or a pair for each group, written by an earlier grid and never again.
        int block_k;
    };

    template <class Shape, class KernelParams, class Visit>
    DG_DEVICE static void for_each_tile(const KernelParams& params, Visit visit) {
        const Params& own = params.scheduler;
        const TileGrid<Shape> grid(params.operands, params.team);
        int group = 0, index = cute::cluster_id_in_grid().x;
        for_each_k_group(own.layout, own.block_k, params.operands.k_blocks, [&](const Extent&, int first, int blocks) {
            for (const int end = min(group + 32, own.layout.groups); group < end; ++group, index -= grid.size()) {
                for (; index < grid.size(); index += cute::cluster_grid_dims().x) {
                    Tile tile = grid.tile(params, index);
                    tile.d_batch = group;
                    tile.k_begin = __shfl_sync(kAllLanes, first, group % 32);
                    tile.k_blocks = __shfl_sync(kAllLanes, blocks, group % 32);
                    visit(tile);
                }
            }
        });
    }
};

}  // namespace deep_gemm
