// Scales for a CTA that has one tile: the math warps read them all at once, while the first stages travel.
#pragma once

#include <deep_gemm/loaders/scale_loader.cuh>

namespace deep_gemm {

// They lie after the stages. A row past the tile's last keeps what it finds there, and is never stored.
template <class Config>
struct ResidentScales : NoScales {
    using Shape = typename Config::Shape;

    static constexpr int kRows = Shape::kRows, kMathThreads = 32 * Shape::kMathWarps;
    static constexpr int kScaleRows = Config::FormatB::kScaleRows, kGroups = ceil_div(Shape::kColumns, kScaleRows);
    static constexpr bool kPacked = Config::FormatB::kPacked;
    static_assert(Config::kOneTile && !Config::Epilogue::kGated && kGroups <= 2);
    static_assert(kScaleRows % Shape::kColumns == 0 || Shape::kColumns % kScaleRows == 0);

    struct Params {
        Scales a, b;
    };

    struct alignas(8) Block {
        float rows[kRows], groups[2];
    };

    DG_DEVICE static Block* blocks(const Geometry& geometry, SharedStorage<Config>& shared) {
        return reinterpret_cast<Block*>(shared.stages() + geometry.stages);
    }

    // What a thread of a swap-AB tile multiplies one block's products by.
    template <int>
    struct Factors {
        float2 pairs[kRows / 8];

        DG_DEVICE void load(const Geometry& geometry, SharedStorage<Config>& shared, uint32_t, int block, int warp) {
            const Block& from = blocks(geometry, shared)[block];
            const float group = kPacked ? 1 : from.groups[kGroups > 1 ? warp * kWarpRows / kScaleRows : 0];
#pragma unroll
            for (int i = 0; i < kRows / 8; ++i) {
                const float2 pair = reinterpret_cast<const float2*>(from.rows)[4 * i + lane_index() % 4];
                pairs[i] = {pair.x * group, pair.y * group};
            }
        }

        DG_DEVICE float promote(int i, float partial, float total) const {
            return fmaf(i % 2 ? pairs[i / 4].y : pairs[i / 4].x, partial, total);
        }
    };

    DG_DEVICE static void fetch(const GemmParams<Config>& params, SharedStorage<Config>& shared, const Tile& tile) {
        const Share rows = of_rows(params, shared, tile), groups = of_groups(params, shared, tile);
        if constexpr (kPacked) prefetch_row_scales<Config>(params.scales.b, tile, params.geometry.n);
        if (groups.blocks > 0 && params.scales.b.data) prefetch_to_l2(groups.from);
        wait_for_previous_grid();
        if (params.scales.a.is_fp32()) copy<kRowStep>(params.scales.a, rows);
        if (params.scales.b.is_fp32()) copy<kGroupStep>(params.scales.b, groups);
    }

    DG_DEVICE static void await(const GemmParams<Config>& params, SharedStorage<Config>& shared, const Tile& tile) {
        // The main loop takes whole stages. A block past the end of K is all zeros, but stale scales might be NaN.
        const int live = live_blocks(params, tile), all = round_up<uint32_t>(tile.k_blocks, Shape::kStageBlocks);
#pragma unroll 1
        for (int i = threadIdx.x; i < (all - live) * kBlockFloats; i += kMathThreads)
            reinterpret_cast<float*>(blocks(params.geometry, shared) + live)[i] = 0;
        if (!params.scales.a.is_fp32()) widen<kRowStep, 4>(params.scales.a, of_rows(params, shared, tile));
        if (!params.scales.b.is_fp32()) widen<kGroupStep, 1>(params.scales.b, of_groups(params, shared, tile));
        wait_for_async_copies();
        named_barrier_sync(kMathThreads, 0);  // Every warp reads what the others wrote.
    }

private:
    // A thread keeps to one row and to one group, and takes a block at each step.
    static constexpr int kRowStep = kMathThreads / kRows, kGroupStep = kMathThreads / kGroups;
    static constexpr int kBlockFloats = sizeof(Block) / sizeof(float);

    struct Share {
        const uint8_t* from;
        float* to;
        int blocks;  // From its first to the end.
    };

    DG_DEVICE static int live_blocks(const GemmParams<Config>& params, const Tile& tile) {
        return min(tile.k_blocks, params.geometry.k_blocks - tile.k_begin);
    }

    DG_DEVICE static Share of_rows(const GemmParams<Config>& params, SharedStorage<Config>& shared, const Tile& tile) {
        const int row = threadIdx.x % kRows, block = threadIdx.x / kRows;
        return {params.scales.a.at(tile.a_batch, tile.row + row, tile.k_begin + block),
                blocks(params.geometry, shared)[block].rows + row,
                row < tile.rows && block < kRowStep ? live_blocks(params, tile) - block : 0};
    }

    DG_DEVICE static Share of_groups(const GemmParams<Config>& params, SharedStorage<Config>& shared,
                                     const Tile& tile) {
        const int group = threadIdx.x % kGroups, block = threadIdx.x / kGroups;
        const uint32_t column =
            kGroups > 1 ? min(tile.column + group * kScaleRows, params.geometry.n - 1) : tile.column;
        return {params.scales.b.at(tile.b_batch, column / kScaleRows, tile.k_begin + block),
                blocks(params.geometry, shared)[block].groups + group, kPacked ? 0 : live_blocks(params, tile) - block};
    }

    template <int kStep>
    DG_DEVICE static void copy(const Scales& scales, Share share) {
#pragma unroll 1
        for (; share.blocks > 0; share.blocks -= kStep) {
            copy_async(share.to, share.from);
            share.from += kStep * scales.block_bytes, share.to += kStep * kBlockFloats;
        }
    }

    // No copy widens, so narrow scales pass through registers, in batches.
    template <int kStep, int kBatch>
    DG_DEVICE static void widen(const Scales& scales, Share share) {
#pragma unroll 1
        for (; share.blocks > 0; share.blocks -= kBatch * kStep) {
            uint32_t bits[kBatch] = {};
#pragma unroll
            for (int i = 0; i < kBatch; ++i, share.from += kStep * scales.block_bytes)
                if (i * kStep < share.blocks) bits[i] = scales.load(share.from);
#pragma unroll
            for (int i = 0; i < kBatch; ++i, share.to += kStep * kBlockFloats)
                if (i * kStep < share.blocks) *share.to = scales.value(bits[i]);
        }
    }
};

}  // namespace deep_gemm
