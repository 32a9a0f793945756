// Groups of rows, each with its own weights. Tiles cover live rows only.
#pragma once

#include <deep_gemm/schedulers/extents.cuh>
#include <deep_gemm/schedulers/scheduler.cuh>

namespace deep_gemm {

// A multicast pair always takes the same rows, so it never spans two groups.
//
// Reading every row's id would delay the first tile, so the walk only samples them. Its extents then say who is
// responsible for which rows, and that cluster reads their ids and multiplies each run by the weights that it names.
template <class Config>
struct MGroupedScheduler : SchedulerDefaults {
    using Shape = typename Config::Shape;

    static constexpr bool kRaggedRows = true;
    static constexpr bool kMayClaim = Shape::kRows > kWgmmaM;  // A short tile has no time for it.

    // Two launches on packed weights may share a layout of ends. One then takes the tails, and the other the rest.
    struct Tails {
        uint32_t period, most_rows;  // A tail is what a group has past a multiple of `period`, if no more than this.
        int takes_them;

        DG_DEVICE void cut(Extent& rows) const {
            const uint32_t rest = rows.size() & (period - 1), tail = rest <= most_rows ? rest : 0;
            takes_them ? rows.begin = rows.end - tail : rows.end -= tail;
        }
    };

    struct Params {
        GroupLayout layout;
        Tails tails;  // With zeros, there are none. The period is a power of two.
        // Null, or a zero. CTAs then claim tiles as they become free, which keeps those that share weights in step.
        // It needs clusters of one.
        int* claimed;
        int zero_padding, raster_group;
        int even_waves;  // Nonzero if memory sets the pace: see `busy_clusters`.
    };

    struct Shared {
        Barrier nearly_loaded;  // A phase for each tile.
    };

    DG_DEVICE static void init(Shared& shared) { shared.nearly_loaded.init(1); }

    // The last stages of a tile hide the claim of the next.
    DG_DEVICE static void on_load(Shared& shared, const Tile& tile, int blocks_left) {
        if constexpr (kMayClaim)
            shared.nearly_loaded.arrive_if((blocks_left == min(tile.k_blocks - 1, 2)) & (lane_index() == 0));
    }

    template <class Visit>
    DG_DEVICE static void for_each_tile(const GemmParams<Config>& all, Shared& shared, Visit visit) {
        const Params& params = all.scheduler;
        const Geometry& geometry = all.geometry;
        const GroupLayout& layout = params.layout;
        const int columns = clusters_for(ceil_div<uint32_t>(geometry.n, Shape::kColumns), geometry.cluster.n);
        const bool claims = kMayClaim && params.claimed;
        uint32_t phase = 0;
        const auto emit = [&](Extent rows, int column) {
            const int batch = layout.kind == GroupLayout::kCounts ? rows.group : 0;
            column = (column * geometry.cluster.n + cute::block_rank_in_cluster()) * Shape::kColumns;
            const Tile tile{rows.begin, column, rows.size(), batch, batch, rows.group, 0, geometry.k_blocks};
            visit(tile);
            Config::ScaleLoader::prefetch(all, tile);
            if (claims) shared.nearly_loaded.wait(phase++ % 2);
        };
        const int clusters = busy_clusters(params, columns);
        if (cute::cluster_id_in_grid().x >= clusters) return;
        int index = cute::cluster_id_in_grid().x, passed = 0;  // Tiles after, and before, the first extent in hand.
        Extent mine;
        for (ExtentWalk walk(layout); walk.next(mine);) {
            if constexpr (Config::FormatB::kPacked) params.tails.cut(mine);
            const int tiles_end = warp_running_sum(ceil_div(mine.size(), Shape::kRows) * columns);
            while (const uint32_t ahead = __ballot_sync(kAllLanes, index < tiles_end)) {
                const int owner = __ffs(ahead) - 1;
                const Extent extent = mine.of_lane(owner);
                const int rows = ceil_div(extent.size(), Shape::kRows);
                const int first = __shfl_sync(kAllLanes, tiles_end, owner) - rows * columns;
                const Position at = rasterize(index - first, rows, columns, params.raster_group);
                for_each_run(layout, rows_of(extent, at.row, rows), [&](Extent run) { emit(run, at.column); });
                index = clusters +
                        (claims ? uniform(lane_index() == 0 ? atomicAdd(params.claimed, 1) : 0) - passed : index);
            }
            const int tiles = __shfl_sync(kAllLanes, tiles_end, 31);
            index -= tiles, passed += tiles;
            if (layout.kind != GroupLayout::kRowIds) continue;

            // What passed for padding may hold valid ids too.
            const uint32_t block = uint32_t(mine.end) / layout.alignment;
            const bool checks = block % cute::cluster_grid_dims().x == cute::cluster_id_in_grid().x;
            for_each_lane(mine, checks && mine.end < mine.padded_end, [&](Extent extent) {
                for_each_run(layout, {-1, extent.end, extent.padded_end}, [&](Extent run) {
#pragma unroll 1
                    for (int column = 0; column < columns; ++column) emit(run, column);
                });
            });
        }
    }

    // Padding is never multiplied. Its rows are dealt to the CTAs in turn.
    template <class Visit>
    DG_DEVICE static void for_each_padding_row(const Params& params, Visit visit) {
        if (!params.zero_padding) return;
        const GroupLayout& layout = params.layout;
        const bool has_ids = layout.kind == GroupLayout::kRowIds;
        ExtentWalk walk(layout);
        int row = blockIdx.x + lane_index() * gridDim.x;
        for (Extent mine; has_ids ? uniform(row) < layout.limit : walk.next(mine); row += 32 * gridDim.x) {
            if (has_ids)
                mine.end = row, mine.padded_end = row + (row < layout.limit && layout.group_of_row(row) < 0);
            else
                mine.end += (blockIdx.x + gridDim.x - mine.end % gridDim.x) % gridDim.x;
            for_each_lane(mine, mine.end < mine.padded_end, [&](Extent extent) {
                for (int padding = extent.end; padding < extent.padded_end; padding += gridDim.x) visit(padding);
            });
        }
    }

private:
    // Half the SMs can use all of memory's speed, but a last wave of a few cannot. So only as many clusters work as
    // make every wave equally full. Any estimate is safe, since all make the same one.
    DG_DEVICE static int busy_clusters(const Params& params, int columns) {
        const GroupLayout& layout = params.layout;
        const uint32_t clusters = cute::cluster_grid_dims().x;
        if (!Config::FormatB::kPacked || !params.even_waves || layout.kind == GroupLayout::kRowIds) return clusters;
        uint32_t tiles = 0;
#pragma unroll 4
        for (int group = lane_index(); group < layout.groups; group += 32) {
            const uint32_t before = group && layout.kind == GroupLayout::kEnds ? layout.values[group - 1] : 0;
            const int size =
                layout.values[group] - (layout.alignment > 1 ? round_up<uint32_t>(before, layout.alignment) : before);
            tiles += ceil_div<uint32_t>(min(max(size, 0), layout.limit), Shape::kRows);
        }
        tiles = max(min(__reduce_add_sync(kAllLanes, tiles) * columns, 1u << 30), 1);
        return ceil_div(tiles, ceil_div(tiles, clusters));
    }

    // Spreads an extent's rows evenly over its tiles: a tile of a few rows would waste most of its time.
    DG_DEVICE static Extent rows_of(const Extent& extent, int index, uint32_t tiles) {
        const uint32_t units = ceil_div(extent.size(), Shape::kRowUnit), each = quotient(units, tiles);
        const int taller = units - each * tiles;
        const int begin = extent.begin + (index * each + min(index, taller)) * Shape::kRowUnit;
        return {extent.group, begin, min(begin + int(each + (index < taller)) * Shape::kRowUnit, extent.end)};
    }

    // Visits `rows` or, if there are row ids, each run of at most a tile's rows in it that has the same valid id.
    template <class Visit>
    DG_DEVICE static void for_each_run(const GroupLayout& layout, Extent rows, Visit visit) {
        constexpr int kWindow = Shape::kRows > 128 ? Shape::kRows : 128;
#pragma unroll 1
        for (Extent run = rows; run.begin < rows.end; run.begin = run.end) {
            if (layout.kind == GroupLayout::kRowIds) {
                run.group = layout.group_of_row(run.begin);
                run.end = min(run.begin + kWindow, rows.end);
#pragma unroll 4
                for (int offset = 0; offset < kWindow; offset += 32) {
                    const int row = min(run.begin + offset + lane_index(), rows.end - 1);
                    if (layout.group_of_row(row) != run.group) run.end = min(run.end, row);
                }
                run.end = __reduce_min_sync(kAllLanes, run.end);
                if (run.group < 0) continue;
                run.end = min(run.end, run.begin + Shape::kRows);
            }
            visit(run);
        }
    }

    template <class Visit>
    DG_DEVICE static void for_each_lane(const Extent& mine, bool wanted, Visit visit) {
#pragma unroll 1
        for (uint32_t lanes = __ballot_sync(kAllLanes, wanted); lanes; lanes &= lanes - 1)
            visit(mine.of_lane(__ffs(lanes) - 1));
    }
};

}  // namespace deep_gemm
