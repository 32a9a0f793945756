// The operands and results of the hyper-connection GEMM, and its division into tiles.
#pragma once

#include <deep_gemm/epilogues/cluster_sum.cuh>
#include <deep_gemm/prenorm/warp_sums.cuh>

namespace deep_gemm::prenorm {

constexpr int kBlockK = 2 * kSliceK;

// Rows and columns of one split, and the blocks of K that this CTA adds to them.
struct Tile {
    int row, column, split, block_begin, block_end;
};

// Divides numbers below 2^31 by multiplying, which is quicker and keeps a tile's coordinates in uniform registers.
struct Divisor {
    int value, shift;
    int64_t multiplier;

    DG_DEVICE uint32_t quotient(uint32_t x) const { return uint64_t(x) * uint32_t(multiplier) >> shift; }
    DG_DEVICE uint32_t remainder(uint32_t x) const { return x - quotient(x) * value; }
};

struct Problem {
    TensorMap a, b;
    float *d, *squares;
    int64_t d_split_stride, d_row_stride, squares_split_stride, squares_row_stride;
    Divisor column_tiles, splits;
    Divisor parts;  // Of a split: the cluster's size. With several, a cluster has at most one tile.
    int m, n, tiles;
    int split_blocks, long_splits;  // The first `long_splits` splits have one more block.

    template <int kRows, int kColumns, class Visit>
    DG_DEVICE void for_each_tile(Visit visit) const {
        const uint32_t rank = cute::block_rank_in_cluster();
#pragma unroll 1
        for (int index = cute::cluster_id_in_grid().x; index < tiles; index += cute::cluster_grid_dims().x) {
            const uint32_t run = column_tiles.quotient(index);
            const int row = splits.quotient(run) * kRows, column = column_tiles.remainder(index) * kColumns;
            const int split = splits.remainder(run), blocks = split_blocks + (split < long_splits);
            const int first = split * split_blocks + min(split, long_splits);
            const int begin = first + parts.quotient(rank * blocks), end = first + parts.quotient((rank + 1) * blocks);
            visit(Tile{row, column, split, begin, end});
        }
    }

    // A whole warp stores a finished fragment of `Sums`, whose rows start at `first_row`.
    template <class Sums>
    DG_DEVICE void store(const Tile& tile, int first_row, uint32_t index, float4 x) const {
        const int quarter = lane_index() % 4, row = first_row + row_in_group(), column = tile.column + 2 * quarter;
        if (index < Sums::kSquares) {
            const int down = index / Sums::kColumnGroups * 16, across = index % Sums::kColumnGroups * 8;
            float* corner = d + tile.split * d_split_stride + row * d_row_stride + column;
            const auto store_pair = [&](int rows_down, float2 pair) {
                float2* to = reinterpret_cast<float2*>(corner + rows_down * d_row_stride + across);
                if (row + rows_down < m && column + across < n) *to = pair;
            };
            store_pair(down, {x.x, x.y}), store_pair(down + 8, {x.z, x.w});
            return;
        }
        // Four lanes hold a part for each of four row groups, and each ends with the whole for one.
        transpose_pair(x.x, x.y, 1), transpose_pair(x.z, x.w, 1);
        float first = x.x + x.y, second = x.z + x.w;
        transpose_pair(first, second, 2);
        const int group = 4 * (index - Sums::kSquares) + quarter;
        if (tile.column == 0 && group < Sums::kRowGroups && row + 8 * group < m)
            squares[tile.split * squares_split_stride + (row + 8 * group) * squares_row_stride] = first + second;
    }
};

}  // namespace deep_gemm::prenorm
