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
        const Params& params = all.scheduler;
        const Geometry& geometry = all.geometry;
        const TileGrid<Shape> grid(geometry);
        const uint32_t index = cute::cluster_id_in_grid().x + turn * cute::cluster_grid_dims().x;
        if (index >= grid.size() * params.batches) return {.rows = Tile::kNoMore};
        const int batch = quotient(index, grid.size());
        Tile tile = grid.tile(geometry, index - batch * grid.size(), params.raster_group);
        tile.a_batch = tile.b_batch = tile.d_batch = batch;
        tile.k_blocks = geometry.k_blocks;
        if constexpr (Config::Epilogue::kSplitK) split_k<Shape>(tile, geometry.cluster.k);
        return tile;
    }
};

}  // namespace deep_gemm
