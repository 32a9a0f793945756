// What a scale loader offers, and the scales that travel with a stage.
#pragma once

#include <deep_gemm/tensors.cuh>
#include <deep_gemm/tiles/shared.cuh>

namespace deep_gemm {

// A scale loader has `Params` and `Shared`, and may override what is here. If it has warps, each of them runs
// `run(params, shared, first_tile, warp)`, and kArrivals of theirs complete a stage.
// On its own, this is the scale loader of formats with no scales.
struct NoScales {
    static constexpr int kWarps = 0, kArrivals = 0;
    static constexpr bool kLoadsRows = false;        // Whether it brings `a` too ...
    static constexpr bool kStoresRows = false;       // ... and does so by ordinary stores.
    static constexpr bool kHasColumnScales = false;  // Whether its factors include the row scales of packed weights.

    using Params = Nothing;
    using Shared = Nothing;

    // A scheduler's warp may call this with `(params, tile)`, well ahead of the tile's turn.
    template <class... Arguments>
    DG_DEVICE static void prefetch(const Arguments&...) {}

    // An idle producer warp of the standard kernel calls this with `(params, shared, first_tile)`, as `run` begins.
    template <class... Arguments>
    DG_DEVICE static void help_start(const Arguments&...) {}

    // The math warps of the one-tile kernel call these with `(params, shared, tile)`: the first as early as they
    // can, and the second before they multiply.
    template <class... Arguments>
    DG_DEVICE static void fetch(const Arguments&...) {}
    template <class... Arguments>
    DG_DEVICE static void await(const Arguments&...) {}

    // Those of a swap-AB tile call this at a tile's first stage, with `(params, shared, tile, stage, warp, totals)`.
    template <class... Arguments>
    DG_DEVICE static void add_terms(const Arguments&...) {}
};

// A tile's scales for one block of K. A group is the columns that share a scale of `b` wherever the tile lies.
template <class Config>
struct alignas(16) BlockScales {
    using Shape = typename Config::Shape;

    static constexpr bool kGated = Config::Epilogue::kGated;
    static constexpr int kGroupColumns =
        greatest_common_divisor(Shape::kSwapAB ? Shape::kColumns : Shape::kStepColumns, Config::FormatB::kScaleRows);
    static constexpr int kGroups = kGated ? 2 : Shape::kColumns / kGroupColumns;
    static_assert(!kGated || 2 * Config::FormatB::kScaleRows % Shape::kColumns == 0);

    float rows[Shape::kRows + 4];  // The tile's first row may lie up to three places in.
    float groups[round_up(kGroups, 4)];

    // A group's scale times a row's. Packed weights have none for a block.
    DG_DEVICE static float product(float of_row, float of_group) {
        return Config::FormatB::kPacked ? of_row : of_row * of_group;
    }

    DG_DEVICE static constexpr int group_of(int column) {
        return kGated ? column / kGateRun % 2 : column / kGroupColumns;
    }
};

// Of packed weights, whose scales of `b` are one for each row. A whole warp calls this.
template <class Config>
DG_DEVICE void prefetch_row_scales(const Scales& scales, const Tile& tile, int n) {
    for_each_eighth_row_of_b<Config>(tile, n, [&](int row) { prefetch_to_l2(scales.at(tile.b_batch, row, 0)); });
}

// Brings the scale of `b` for each of a tile's groups. Each lane reads those of one block of K, 32 blocks at a time.
template <class Config>
class GroupScaleStream {
    using Block = BlockScales<Config>;

    static constexpr bool kExist = !Config::FormatB::kPacked;

public:
    DG_DEVICE GroupScaleStream(const Scales& scales, const Geometry& geometry, const Tile& tile)
        : scales_(scales), geometry_(geometry), tile_(tile) {}

    // A short tile has no time to wait for memory.
    DG_DEVICE void prefetch() const {
        if constexpr (kExist) {
            const int k_block = tile_.k_begin + min(lane_index() / 2 * 4, tile_.k_blocks - 1);
            const uint32_t row = scale_row(tile_.column, lane_index() % 2 * (Block::kGroups - 1));
            if (scales_.data) prefetch_to_l2(scales_.at(tile_.b_batch, row, k_block));
        } else {
            prefetch_row_scales<Config>(scales_, tile_, geometry_.n);
        }
    }

    // Also waits for the previous grid.
    DG_DEVICE void fetch(int block) {
        const int k_block = tile_.k_begin + min(block + lane_index(), tile_.k_blocks - 1);
        const uint8_t* const first = scales_.at(tile_.b_batch, 0, k_block);
        const auto of_group = [&, column = tile_.column](int group) {
            return first + scale_row(column, group) * scales_.row_bytes;
        };
        if (kExist && scales_.data) prefetch_to_l2(of_group(0));
        if (kExist && scales_.data && Block::kGroups > 1) prefetch_to_l2(of_group(Block::kGroups - 1));
        wait_for_previous_grid();
        if (kExist && scales_.is_fp32()) {
#pragma unroll
            for (int i = 0; i < Block::kGroups; ++i) held_[i] = *reinterpret_cast<const float*>(of_group(i));
        } else if (kExist) {
#pragma unroll(Block::kGroups <= 2 ? 2 : 1)
            for (int group = 0; group < Block::kGroups; ++group) {
#pragma unroll
                for (int i = 1; i < Block::kGroups; ++i) held_[i - 1] = held_[i];
                held_[Block::kGroups - 1] = scales_.read(of_group(group));
            }
        }
    }

    // This lane's block.
    DG_DEVICE void write(float* groups) const {
#pragma unroll
        for (int i = 0; i < Block::kGroups; ++i)
            if (kExist) groups[i] = held_[i];
    }

private:
    // Gate and up rows each start a block of scales of their own.
    DG_DEVICE uint32_t scale_row(int tile_column, int group) const {
        constexpr uint32_t kRows = Config::FormatB::kScaleRows;
        const int n = geometry_.n;
        if constexpr (Block::kGated)
            return min(tile_column, n - 1) / (2 * kRows) + group * ceil_div<uint32_t>(n, 2 * kRows);
        return min(tile_column + group * Block::kGroupColumns, n - 1) / kRows;
    }

    const Scales& scales_;
    const Geometry& geometry_;
    const Tile& tile_;
    float held_[Block::kGroups];
};

}  // namespace deep_gemm
