// Groups of rows, each with its own weights. Tiles cover live rows only, in whole slabs.
#pragma once

#include <deep_gemm/schedulers/extents.cuh>
#include <deep_gemm/schedulers/tile.cuh>

namespace deep_gemm {

// A pair of CTAs always takes the same rows (`along_n`), so it never spans two groups.
struct MGroupedScheduler : SchedulerDefaults {
    static constexpr bool kRaggedRows = true;

    struct Params {
        GroupLayout layout;
        int zero_padding;
    };

    template <class Shape, class KernelParams, class Visit>
    DG_DEVICE static void for_each_tile(const KernelParams& params, Visit visit) {
        const GroupLayout& layout = params.scheduler.layout;
        const int columns = teams_for(ceil_div<uint32_t>(params.operands.n, Shape::kColumns), params.team.along_n);
        int index = cute::cluster_id_in_grid().x;  // Counted from the first tile of the extents in hand.
        Extent mine;
        for (ExtentWalk walk(layout); walk.next(mine);) {
            const int tiles_end = warp_running_sum(ceil_div(mine.size(), Shape::kRows) * columns);
            while (const uint32_t ahead = __ballot_sync(kAllLanes, index < tiles_end)) {
                const int owner = __ffs(ahead) - 1;
                const Extent extent = mine.of_lane(owner);
                const int rows = ceil_div(extent.size(), Shape::kRows);
                const int first = __shfl_sync(kAllLanes, tiles_end, owner) - rows * columns;
                const GridPosition at = in_bands(index - first, rows, columns, params.band_tiles);

                Tile tile = rows_of<Shape>(extent, at.row, rows);
                tile.column = (at.column * params.team.along_n + cute::block_rank_in_cluster()) * Shape::kColumns;
                tile.a_batch = tile.d_batch = layout.kind == GroupLayout::kCounts ? extent.group : 0;
                tile.b_batch = extent.group;
                tile.k_blocks = params.operands.k_blocks;
                visit(tile);
                index += cute::cluster_grid_dims().x;
            }
            index -= __shfl_sync(kAllLanes, tiles_end, 31);
        }
    }

    // Padding is never multiplied. Its rows of the output are dealt to the CTAs, which write zeros.
    template <class KernelParams>
    DG_DEVICE static void fill_padding(const KernelParams& params) {
        if (!params.scheduler.zero_padding) return;
        Extent mine;
        for (ExtentWalk walk(params.scheduler.layout); walk.next(mine);) {
            mine.end += (blockIdx.x + gridDim.x - mine.end % gridDim.x) % gridDim.x;
            for (uint32_t todo = __ballot_sync(kAllLanes, mine.end < mine.padded_end); todo; todo &= todo - 1) {
                const Extent extent = mine.of_lane(__ffs(todo) - 1);
                for (int row = extent.end; row < extent.padded_end; row += gridDim.x) params.output.zero_row(row);
            }
        }
    }

private:
    // Spreads the slabs evenly over the extent's tiles: a tile of one slab would waste most of its time.
    template <class Shape>
    DG_DEVICE static Tile rows_of(const Extent& extent, int index, uint32_t tiles) {
        const uint32_t slabs = ceil_div(extent.size(), kSlabRows), each = quotient(slabs, tiles);
        const int taller = slabs - each * tiles;
        Tile tile{};
        tile.row = extent.begin + (index * each + min(index, taller)) * kSlabRows;
        tile.rows = min(int(each + (index < taller)) * kSlabRows, extent.end - tile.row);
        return tile;
    }
};

}  // namespace deep_gemm
