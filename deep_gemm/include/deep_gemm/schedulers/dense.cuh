// The tiles of one matrix product, or of a batch of them, dealt to the clusters in turn.
#pragma once

#include <deep_gemm/schedulers/tile.cuh>

namespace deep_gemm {

// A cluster's tiles taken together, and this CTA's among them.
template <class Shape>
struct TileGrid {
    int rows, columns;

    DG_DEVICE TileGrid(const Operands& operands, const Teamwork& team)
        : rows(ceil_div(ceil_div(operands.m, Shape::kRows), team.along_m)),
          columns(ceil_div(ceil_div(operands.n, Shape::kColumns), team.along_n)) {}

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

    template <class Shape, class KernelParams, class Visit>
    DG_DEVICE static void for_each_tile(const KernelParams& params, Visit visit) {
        const TileGrid<Shape> grid(params.operands, params.team);
        const uint32_t parts = params.team.along_k, part = parts > 1 ? cute::block_rank_in_cluster() : 0;
        const int k_begin = part * params.operands.k_blocks / parts;
        const int k_end = (part + 1) * params.operands.k_blocks / parts;
        for (int index = cute::cluster_id_in_grid().x; index < grid.size() * params.scheduler.batches;
             index += cute::cluster_grid_dims().x) {
            const int batch = uint32_t(index) / grid.size();
            Tile tile = grid.tile(params, index - batch * grid.size());
            tile.a_batch = tile.b_batch = tile.d_batch = batch;
            tile.k_begin = k_begin;
            tile.k_blocks = k_end - k_begin;
            visit(tile);
        }
    }
};

}  // namespace deep_gemm
