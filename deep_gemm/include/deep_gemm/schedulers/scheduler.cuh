// What a scheduler offers, and the order in which it takes the tiles of one matrix.
#pragma once

#include <deep_gemm/tiles/shared.cuh>

namespace deep_gemm {

// A scheduler says which tiles a CTA computes. It has `Params`, may override what is here, and has one of:
//
//     tile(params, turn)                       if it reads no layout
//     for_each_tile(params, shared, visit)     if it does
//
// A whole warp runs these.
struct SchedulerDefaults {
    static constexpr bool kReadsLayout = true;  // Tiles are known only after the previous grid.
    static constexpr bool kRaggedRows = false;  // Tiles start at any row, and rows past a tile's end are another's.
    static constexpr bool kGroupsAlongK = false;
    static constexpr bool kSumsTiles = false;  // A CTA's products add up to one, which goes to `output_tile`.

    using Shared = Nothing;

    // One thread calls this, at the start.
    template <class Shared>
    DG_DEVICE static void init(Shared&) {}

    // The loader's warp calls this for each stage of a tile.
    template <class Shared>
    DG_DEVICE static void on_load(Shared&, const Tile&, int blocks_left) {}

    // Visits this CTA's share of the rows that are to become zeros.
    template <class Params, class Visit>
    DG_DEVICE static void for_each_padding_row(const Params&, Visit) {}
};

// A division takes a hundred clocks, and the first load waits for those that place its tile. Most have a trivial
// result.
DG_DEVICE uint32_t quotient(uint32_t x, uint32_t y) { return x < y ? 0 : y == 1 ? x : x / y; }

// A third of that time, for an `x` below 2^20: the half then outweighs the reciprocal's error.
DG_DEVICE uint32_t small_quotient(uint32_t x, uint32_t y) {
    float inverse;
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(inverse) : "f"(float(y)));
    return (x + 0.5f) * inverse;
}

// `size` is 1 or 2.
DG_DEVICE int clusters_for(int tiles, int size) { return (tiles + size - 1) >> (size - 1); }

// Goes down a raster group of rows, then across, and returns the other way in the next group.
// Tiles that run at the same time then share their operands in L2.
DG_DEVICE Position rasterize(uint32_t index, uint32_t rows, uint32_t columns, uint32_t group_rows) {
    const uint32_t group = quotient(index, group_rows * columns), inside = index - group * group_rows * columns;
    const uint32_t height = min(group_rows, rows - group * group_rows), column = quotient(inside, height);
    return {int(group * group_rows + inside - column * height), int(group % 2 ? columns - 1 - column : column)};
}

// The first block of a share of K. Shares are whole stages, and those of BF16 are the same in every kernel.
template <class Config>
DG_DEVICE int split_k_begin(int k_blocks, uint32_t rank, uint32_t splits) {
    constexpr uint32_t kUnit = Config::FormatA::kScaled ? Config::Shape::kStageBlocks : 2;
    return rank * ceil_div<uint32_t>(k_blocks, kUnit) / splits * kUnit;
}

// Cuts a tile down to this CTA's share of its K. The last may reach past the end.
template <class Config>
DG_DEVICE void split_k(Tile& tile, uint32_t splits) {
    const uint32_t rank = cute::block_rank_in_cluster();
    tile.k_begin = split_k_begin<Config>(tile.k_blocks, rank, splits);
    tile.k_blocks = split_k_begin<Config>(tile.k_blocks, rank + 1, splits) - tile.k_begin;
}

// The tiles of one matrix, those of a multicast pair counting as one.
template <class Shape>
struct TileGrid {
    int rows, columns;

    DG_DEVICE explicit TileGrid(const Geometry& geometry)
        : rows(clusters_for(ceil_div<uint32_t>(geometry.m, Shape::kRows), geometry.cluster.m)),
          columns(clusters_for(ceil_div<uint32_t>(geometry.n, Shape::kColumns), geometry.cluster.n)) {}

    DG_DEVICE int size() const { return rows * columns; }

    DG_DEVICE Tile tile(const Geometry& geometry, int index, int raster_group) const {
        return tile_at(geometry, rasterize(index, rows, columns, raster_group));
    }

    DG_DEVICE static Tile tile_at(const Geometry& geometry, Position at) {
        const ClusterShape cluster = geometry.cluster;
        Tile tile{};
        tile.row = (at.row * cluster.m + (blockIdx.x & (cluster.m - 1))) * Shape::kRows;
        tile.column = (at.column * cluster.n + (blockIdx.x & (cluster.n - 1))) * Shape::kColumns;
        tile.rows = min(max(geometry.m - tile.row, 0), Shape::kRows);
        return tile;
    }
};

}  // namespace deep_gemm
