// Groups along K, each with its own output matrix: the weight gradients of experts.
#pragma once

#include <deep_gemm/schedulers/extents.cuh>
#include <deep_gemm/schedulers/scheduler.cuh>

namespace deep_gemm {

// Every group has the same grid of tiles, and starts a new block of scales. A cluster takes its tiles from one group.
template <class Config>
struct KGroupedScheduler : SchedulerDefaults {
    static constexpr bool kGroupsAlongK = true;

    struct Params {
        GroupLayout layout;
        int block_k, raster_group;
        int size_multiple;  // A power of two that must divide each group's start and size.
    };

    template <class Visit>
    DG_DEVICE static void for_each_tile(const GemmParams<Config>& all, Shared&, Visit visit) {
        const Params& params = all.scheduler;
        const Geometry& geometry = all.geometry;
        const TileGrid<typename Config::Shape> grid(geometry);
        int group = 0, index = cute::cluster_id_in_grid().x, blocks_before = 0, largest = 0;
        Extent mine;
        for (ExtentWalk walk(params.layout); walk.next(mine);) {
            int blocks = ceil_div<uint32_t>(mine.size(), params.block_k);
            const int end = blocks_before + warp_running_sum(blocks);
            int first = blocks ? end - blocks : 0;
            blocks_before = __shfl_sync(kAllLanes, end, 31);
            if (is_broken(params, mine, largest) || (blocks && end > geometry.k_blocks))
                first = Tile::kInvalidK, blocks = 0;

            for (const int last = min(group + 32, params.layout.groups); group < last; ++group, index -= grid.size()) {
                for (; index < grid.size(); index += cute::cluster_grid_dims().x) {
                    Tile tile = grid.tile(geometry, index, params.raster_group);
                    tile.d_batch = group;
                    tile.k_begin = __shfl_sync(kAllLanes, first, group % 32);
                    tile.k_blocks = __shfl_sync(kAllLanes, blocks, group % 32);
                    visit(tile);
                }
            }
        }
    }

private:
    // Whether the walk had to cut the group short, or no tensor map can describe it. `largest` is that of all the
    // layout's values before this round's.
    DG_DEVICE static bool is_broken(const Params& params, const Extent& extent, int& largest) {
        const GroupLayout& layout = params.layout;
        const int value = extent.group < layout.groups ? layout.values[extent.group] : 0;
        const int below = __shfl_up_sync(kAllLanes, value, 1);
        const int before = warp_scan(lane_index() ? below : largest, [](int x, int y) { return max(x, y); });
        largest = __shfl_sync(kAllLanes, max(before, value), 31);
        const bool cut = layout.kind == GroupLayout::kSizes
                             ? value > extent.size()
                             : value > layout.limit && value > round_up<uint32_t>(before, layout.alignment);
        return cut || (extent.size() && (extent.begin | extent.end) & (params.size_multiple - 1));
    }
};

}  // namespace deep_gemm
