// Scales for a swap-AB CTA that has one tile: the math warps read them all at once, while the first stages travel.
#pragma once

#include <deep_gemm/loaders/scale_loader.cuh>

namespace deep_gemm {

// After the stages, shared memory holds the product of the two scales for each block of K and row.
template <class Config>
struct ResidentScales : NoScales {
    using Shape = typename Config::Shape;

    static constexpr int kRows = Shape::kRows, kMathThreads = 32 * Shape::kMathWarps;
    static constexpr bool kPacked = Config::FormatB::kPacked;
    static_assert(!Config::Scheduler::kReadsLayout && !Config::Epilogue::kGated);
    static_assert(Config::FormatB::kScaleRows % Shape::kColumns == 0, "a tile has one scale of `b`");

    struct Params {
        Scales a, b;
    };

    // What a thread multiplies one block's products by.
    template <int>
    struct Factors {
        float2 pairs[kRows / 8];

        DG_DEVICE void load(const Geometry& geometry, SharedStorage<Config>& shared, uint32_t, int block, int) {
            const auto* from = reinterpret_cast<const float2*>(products(geometry, shared) + block * kRows);
#pragma unroll
            for (int i = 0; i < kRows / 8; ++i) pairs[i] = from[4 * i + lane_index() % 4];
        }

        DG_DEVICE float promote(int i, float partial, float total) const {
            return fmaf(i % 2 ? pairs[i / 4].y : pairs[i / 4].x, partial, total);
        }
    };

    template <class Totals>
    DG_DEVICE static void prepare(const GemmParams<Config>& params, SharedStorage<Config>& shared, const Tile& tile,
                                  Totals&) {
        if (!params.scales.a.is_fp32() || !params.scales.b.is_fp32())
            load(params, shared, tile, [](const Scales& scales, const uint8_t* at) { return scales.read(at); });
        else
            load(params, shared, tile, [](auto&, const uint8_t* at) { return *reinterpret_cast<const float*>(at); });
        named_barrier_sync(kMathThreads, 0);  // Every warp reads what the others wrote.
    }

private:
    DG_DEVICE static float* products(const Geometry& geometry, SharedStorage<Config>& shared) {
        return reinterpret_cast<float*>(shared.stages() + geometry.stages);
    }

    // Each thread keeps to one row and takes every `kStep`-th block. A block past the end of K counts for nothing.
    template <class Read>
    DG_DEVICE static void load(const GemmParams<Config>& params, SharedStorage<Config>& shared, const Tile& tile,
                               Read read) {
        constexpr int kBatch = 8, kStep = kMathThreads / kRows;
        const Scales &a = params.scales.a, &b = params.scales.b;
        const int row = threadIdx.x % kRows, first = tile.k_begin + threadIdx.x / kRows;
        const int end = threadIdx.x < kStep * kRows ? tile.k_begin + tile.k_blocks : 0;
        const int live_end = row < tile.rows ? min(end, params.geometry.k_blocks) : 0;
        const uint8_t* from_a = a.at(tile.a_batch, tile.row + row, first);
        const uint8_t* from_b = b.at(tile.b_batch, tile.column / Config::FormatB::kScaleRows, first);
        float* to = products(params.geometry, shared) + threadIdx.x;
        if constexpr (kPacked) prefetch_row_scales<Config>(b, tile, params.geometry.n);
        if (!kPacked && first < live_end && b.data) prefetch_to_l2(from_b);
        wait_for_previous_grid();
#pragma unroll 1
        for (int block = first; block < end; block += kBatch * kStep) {
            float of_a[kBatch] = {}, of_b[kBatch] = {};
#pragma unroll
            for (int i = 0; i < kBatch; ++i) {
                if (block + i * kStep < live_end) of_a[i] = read(a, from_a), of_b[i] = kPacked ? 1 : read(b, from_b);
                from_a += kStep * a.block_bytes, from_b += kStep * b.block_bytes;
            }
#pragma unroll
            for (int i = 0; i < kBatch; ++i, to += kStep * kRows)
                if (block + i * kStep < end) *to = of_a[i] * of_b[i];
        }
    }
};

}  // namespace deep_gemm
