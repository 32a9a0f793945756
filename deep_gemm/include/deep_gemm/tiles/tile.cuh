// What all of a GEMM's plug-ins share: its sizes, a unit of work, and the barriers between the CTA's roles.
#pragma once

#include <deep_gemm/formats.cuh>
#include <deep_gemm/ptx/copy.cuh>
#include <deep_gemm/ptx/wgmma.cuh>

namespace deep_gemm {

// At most one of the three is above 1.
struct ClusterShape {
    int m;  // 2: a pair takes tiles above each other, and each multicasts half of `b`.
    int n;  // 2: a pair takes tiles beside each other, and each multicasts half of `a`.
    int k;  // Split-K: up to 8 CTAs share one tile.

    DG_DEVICE int multicast_size() const { return m * n; }
    DG_DEVICE int size() const { return multicast_size() * k; }
};

struct Geometry {
    int m, n, k_blocks;
    int stages;  // Buffers between the loaders and the main loop.
    ClusterShape cluster;
    // Nonzero if all inputs but `a` and its scales were final when the previous grid's wait returned, and it lets this
    // one start only after that. The swap-AB kernel then fills its stages with weights while that grid still runs.
    int starts_early;

    // For a thread that reads only those.
    DG_DEVICE void wait_for_weights() const {
        if (!starts_early) wait_for_previous_grid(), allow_next_grid();
    }
};

struct alignas(16) Tile {
    static constexpr int kNoMore = -1, kInvalidK = -1;

    int row, column;
    int rows;     // Live rows, perhaps none; `kNoMore` ends the work.
    int d_batch;  // The matrix of the output ...
    int a_batch;  // ... and of each operand.
    int b_batch;
    int k_begin, k_blocks;  // `kInvalidK` with no blocks makes the product NaN.

    // A whole warp calls this.
    DG_DEVICE Tile in_uniform_registers() const {
        return {uniform(row),     uniform(column),  uniform(rows),    uniform(d_batch),
                uniform(a_batch), uniform(b_batch), uniform(k_begin), uniform(k_blocks)};
    }
};

// Where a block of K starts in kRows rows of an operand, in a stage of several blocks. Short ones lie side by side in
// rows of 128 bytes.
template <class Format, int kRows>
DG_DEVICE TileAddress block_start(TileAddress first, int block) {
    const int byte = block * Format::kRowBytes;
    return first.plus_rows(byte / kBlockK * kRows).plus_bytes(byte % kBlockK);
}

// Under a gated epilogue the tile's columns alternate: eight gates, from the first half of `b`, then their eight up
// values. A thread then holds both operands of each activation, whichever side of the wgmma the weights take.
constexpr int kGateRun = 8;

// The row of `b` that a column of the product comes from.
template <bool kGated>
DG_DEVICE int b_row(uint32_t column, int n) {
    return kGated ? column / (2 * kGateRun) * kGateRun + column % kGateRun + (column & kGateRun ? n / 2 : 0) : column;
}

// A whole warp visits enough of a tile's rows of `b` to touch every sector of a vector that has a value for each.
template <class Config, class Visit>
DG_DEVICE void for_each_eighth_row_of_b(const Tile& tile, int n, Visit visit) {
    constexpr int kColumns = Config::Shape::kColumns;
#pragma unroll
    for (int first = 0; first < kColumns; first += 8 * 32) {
        const int column = tile.column + first + 8 * fresh_lane_index() % kColumns;
        visit(min(b_row<Config::Epilogue::kGated>(column, n), n - 1));
    }
}

// Hands tiles from the scheduler's warp to the others, each of which releases every tile and counts them itself.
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

// The parameters, or the shared memory, of a plug-in that has none.
struct Nothing {};

// Where a thread's four neighbouring columns lie in a tile.
struct Position {
    int row, column;
};

}  // namespace deep_gemm
