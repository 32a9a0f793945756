// A unit of work, the order in which a matrix's tiles are taken, and the queue that hands them to a CTA's warps.
#pragma once

#include <deep_gemm/gemm/operands.cuh>

namespace deep_gemm {

struct alignas(16) Tile {
    static constexpr int kNoMore = -1;

    int row, column;
    int rows;     // Live rows, perhaps none; `kNoMore` ends the work.
    int d_batch;  // The matrix of the output ...
    int a_batch;  // ... and of each operand.
    int b_batch;
    int k_begin, k_blocks;

    // A whole warp calls this.
    DG_DEVICE Tile in_uniform_registers() const {
        return {uniform(row),     uniform(column),  uniform(rows),    uniform(d_batch),
                uniform(a_batch), uniform(b_batch), uniform(k_begin), uniform(k_blocks)};
    }
};

// A division takes a hundred clocks, and the first load waits for those that place its tile. Most have a trivial
// result.
DG_DEVICE uint32_t quotient(uint32_t x, uint32_t y) { return x < y ? 0 : y == 1 ? x : x / y; }

// `size` is 1 or 2.
DG_DEVICE int teams_for(int tiles, int size) { return (tiles + size - 1) >> (size - 1); }

struct GridPosition {
    int row, column;
};

// Goes down a band of rows, then across, and returns the other way in the next band.
// Tiles that run at the same time then share their operands in L2.
DG_DEVICE GridPosition in_bands(uint32_t index, uint32_t rows, uint32_t columns, uint32_t band_rows) {
    const uint32_t band = quotient(index, band_rows * columns), inside = index - band * band_rows * columns;
    const uint32_t height = min(band_rows, rows - band * band_rows), column = quotient(inside, height);
    return {int(band * band_rows + inside - column * height), int(band % 2 ? columns - 1 - column : column)};
}

// One warp writes, and every reading warp releases every tile. Each side counts the tiles itself.
struct TileQueue {
    static constexpr uint32_t kDepth = 8;

    Tile tiles[kDepth];
    StageBarriers barriers[kDepth];

    DG_DEVICE void push(uint32_t index, const Tile& tile) {
        cursor(index).wait_until_empty(barriers);
        if (lane_index() == 0) {
            tiles[index % kDepth] = tile;
            barriers[index % kDepth].full.arrive();
        }
        __syncwarp();
    }

    // The tile stays valid until this warp releases it.
    DG_DEVICE const Tile& wait(uint32_t index) {
        cursor(index).wait_until_full(barriers);
        return (*this)[index];
    }

    DG_DEVICE const Tile& operator[](uint32_t index) const { return tiles[index % kDepth]; }

    // One thread speaks for its warp, after the others have read the tile.
    DG_DEVICE void release(uint32_t index) {
        __syncwarp();
        if (lane_index() == 0) barriers[index % kDepth].empty.arrive();
    }

private:
    DG_DEVICE static RingCursor cursor(uint32_t index) { return {index % kDepth, index / kDepth % 2}; }
};

// What a scheduler may override. Each also has `Params`, and either `tile(params, turn)` or, if it reads a layout,
// `for_each_tile`. A whole warp runs these.
struct SchedulerDefaults {
    static constexpr bool kRaggedRows = false;  // Tiles start at any row, and rows past a tile's end are another's.
    static constexpr bool kReadsLayout = true;  // Tiles are known only after the previous grid.
    static constexpr bool kMapsPerGroup = false;

    // Work for the CTA's spare warp.
    template <class Params>
    DG_DEVICE static void fill_padding(const Params&) {}
};

}  // namespace deep_gemm
