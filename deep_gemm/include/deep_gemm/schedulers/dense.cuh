// The tiles of one matrix product, or of a batch of them, dealt to the clusters in turn.
#pragma once

#include <deep_gemm/schedulers/tile.cuh>

namespace deep_gemm {

// A cluster's tiles taken together, and this CTA's among them.
template <class Shape>
struct TileGrid {
    int rows, columns;

    DG_DEVICE TileGrid(const Operands& operands, const Teamwork& team)
        : rows(teams_for(ceil_div<uint32_t>(operands.m, Shape::kRows), team.along_m)),
          columns(teams_for(ceil_div<uint32_t>(operands.n, Shape::kColumns), team.along_n)) {}

    DG_DEVICE int size() const { return rows * columns; }

    template <class Params>
    DG_DEVICE Tile tile(const Params& params, int index) const {
        const Teamwork& team = params.team;
        const int rank = cute::block_rank_in_cluster();
        const GridPosition at = in_bands(index, rows, columns, params.band_tiles);
        Tile tile{};
        tile.row = (at.row * team.along_m + (rank & (team.along_m - 1))) * Shape::kRows;
        tile.column = (at.column * team.along_n + (rank & (team.along_n - 1))) * Shape::kColumns;
        tile.rows = min(max(params.operands.m - tile.row, 0), Shape::kRows);
        return tile;
    }
};

struct DenseScheduler : SchedulerDefaults {
    static constexpr bool kReadsLayout = false;

    struct Params {
        int batches;
    };

    // This CTA's tile at any turn. A grid planned for a larger M may leave it none.
    template <class Shape, class KernelParams>
    DG_DEVICE static Tile tile(const KernelParams& params, int turn) {
        const TileGrid<Shape> grid(params.operands, params.team);
        const uint32_t index = cute::cluster_id_in_grid().x + turn * cute::cluster_grid_dims().x;
        if (index >= grid.size() * params.scheduler.batches) return {.rows = Tile::kNoMore};
        const int batch = quotient(index, grid.size());
        Tile tile = grid.tile(params, index - batch * grid.size());
        tile.a_batch = tile.b_batch = tile.d_batch = batch;
        tile.k_blocks = params.operands.k_blocks;
        if constexpr (Shape::divides_k()) {
            const uint32_t parts = params.team.along_k, part = cute::block_rank_in_cluster();
            tile.k_begin = part * tile.k_blocks / parts;
            tile.k_blocks = (part + 1) * tile.k_blocks / parts - tile.k_begin;
        }
        return tile;
    }
};

}  // namespace deep_gemm
