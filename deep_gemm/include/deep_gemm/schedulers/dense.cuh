// The tiles of one matrix product, or of a batch of them, dealt to the clusters in turn.
#pragma once

#include <deep_gemm/schedulers/scheduler.cuh>

namespace deep_gemm {

template <class Config>
struct DenseScheduler : SchedulerDefaults {
    using Shape = typename Config::Shape;

    static constexpr bool kReadsLayout = false;

    struct Params {
        int batches, raster_group;
    };

    // A grid planned for a larger M may leave a CTA no tile at all.
    DG_DEVICE static Tile tile(const GemmParams<Config>& all, int turn) {
        const Geometry& geometry = all.geometry;
        Tile tile = Config::kOneTile ? from_grid(geometry) : in_turn(all.scheduler, geometry, turn);
        if (!Config::kOneTile && tile.rows == Tile::kNoMore) return {.rows = Tile::kNoMore};
        tile.a_batch = tile.b_batch = tile.d_batch;
        tile.k_blocks = geometry.k_blocks;
        if constexpr (Config::Epilogue::kSplitK) split_k<Config>(tile, geometry.cluster.k);
        return tile;
    }

private:
    // The hardware's index takes a division, by a constant that must first come from memory.
    DG_DEVICE static uint32_t cluster_index(const Geometry& geometry) {
        if constexpr (Config::Epilogue::kSplitK) return cute::cluster_id_in_grid().x;
        return Config::kOneTile ? blockIdx.x : blockIdx.x >> (geometry.cluster.multicast_size() - 1);
    }

    // The one-tile kernel has a cluster for each tile, by columns, rows and matrices. It has no time for divisions.
    DG_DEVICE static Tile from_grid(const Geometry& geometry) {
        const int row = blockIdx.y * Shape::kRows, rows = min(geometry.m - row, Shape::kRows);
        return {row, int(cluster_index(geometry)) * Shape::kColumns, rows > 0 ? rows : Tile::kNoMore, int(blockIdx.z)};
    }

    DG_DEVICE static Tile in_turn(const Params& params, const Geometry& geometry, int turn) {
        const TileGrid<Shape> grid(geometry);
        const uint32_t first = cluster_index(geometry), height = min(grid.rows, params.raster_group);
        if (__builtin_expect(turn == 0 && first < height * grid.columns, true)) {  // In the first raster group.
            const int column = small_quotient(first, height);
            const Tile tile = grid.tile_at(geometry, {int(first - column * height), column});
            __builtin_assume(tile.rows >= 0);
            return tile;
        }
        const uint32_t index = first + turn * cute::cluster_grid_dims().x;
        if (index >= grid.size() * params.batches) return {.rows = Tile::kNoMore};
        const int batch = quotient(index, grid.size());
        Tile tile = grid.tile(geometry, index - batch * grid.size(), params.raster_group);
        tile.d_batch = batch;
        return tile;
    }
};

}  // namespace deep_gemm
