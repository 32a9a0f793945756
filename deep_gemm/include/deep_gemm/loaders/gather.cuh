// Two producer warps that copy a tile's live rows of `a` one by one, from wherever they lie, and bring all the
// scales.
#pragma once

#include <deep_gemm/loaders/scale_loader.cuh>

namespace deep_gemm {

// A stage's other rows keep what they held, which reaches only rows of the product that nobody stores.
// The scales of `a` are FP32. A stage's barrier waits until the copies have landed, so, as in CUTLASS's `cp.async` main
// loop, the wgmmas need no proxy fence.
template <class Config>
struct GatherLoader : NoScales {
    using Shape = typename Config::Shape;
    using Block = BlockScales<Config>;

    static constexpr int kWarps = 2, kArrivals = kWarps, kBlocks = Shape::kStageBlocks,
                         kRowBytes = Config::FormatA::kRowBytes;
    static constexpr bool kLoadsRows = true;
    static_assert(kRowBytes == 128 && 32 % kBlocks == 0);

    struct Params {
        Scales a, b;
        const uint8_t* data;
        int64_t batch_bytes;
        const int* sources;  // Null, or the row of `a` that each row of the product takes.
        int row_bytes, k;
    };

    struct Shared {
        Block stages[Config::kMaxStages][kBlocks];
    };

    // What a thread of the swap-AB kernel multiplies one block's products by.
    template <int kRows>
    struct Factors {
        float2 pairs[kRows / 8];
        float groups[2];  // Of its two columns.

        DG_DEVICE void load(const Geometry&, SharedStorage<Config>& shared, uint32_t stage, int block, int warp) {
            const Block& from = shared.scales.stages[stage][uint32_t(block) % kBlocks];
#pragma unroll
            for (int i = 0; i < kRows / 8; ++i)
                pairs[i] = reinterpret_cast<const float2*>(from.rows)[4 * i + lane_index() % 4];
            groups[0] = from.groups[Block::group_of(Shape::warp_column(warp, 0))];
            groups[1] = Block::kGated ? from.groups[1] : groups[0];
        }

        DG_DEVICE float promote(int i, float partial, float total) const {
            return fmaf(Block::product(i % 2 ? pairs[i / 4].y : pairs[i / 4].x, groups[i / 2 % 2]), partial, total);
        }
    };

    DG_DEVICE static int first_row(const Tile&) { return 0; }

    DG_DEVICE static void prefetch(const GemmParams<Config>& params, const Tile& tile) {
        GroupScaleStream<Config>(params.scales.b, params.geometry, tile).prefetch();
    }

    DG_DEVICE static void run(const GemmParams<Config>& params, SharedStorage<Config>& shared, const Tile&, int warp) {
        wait_for_previous_grid();
        allow_next_grid();
        RingCursor ring;
        for (uint32_t index = 0;; shared.queue.release(index++)) {
            const Tile& tile = shared.queue.wait(index);
            if (tile.rows == Tile::kNoMore) break;
            load(params, shared, tile, ring, warp);
        }
    }

private:
    // Eight lanes copy a row's 128 bytes, so the two warps take eight rows at a time, and a thread one of each eight.
    // It copies the scale of one in each eight of its rows.
    static constexpr int kCopies = Shape::kRows / 8, kScaleCopies = ceil_div(kCopies, 8);

    DG_DEVICE static void load(const GemmParams<Config>& params, SharedStorage<Config>& shared, const Tile& tile,
                               RingCursor& ring, int warp) {
        const Params& own = params.scales;
        const int rows = uniform(tile.rows), k_blocks = uniform(tile.k_blocks), batch = uniform(tile.a_batch);
        const int lane = fresh_lane_index(), first_row = 4 * warp + lane / 8, scale_row = first_row + lane % 8 * 8;
        uint32_t scale_sources[kScaleCopies], sources[kCopies];  // Rows past the last repeat it.
#pragma unroll
        for (int i = 0; i < kScaleCopies; ++i) {
            const int row = tile.row + min(scale_row + 64 * i, rows - 1);
            scale_sources[i] = own.sources ? own.sources[row] : row;
        }
        GroupScaleStream<Config> groups(own.b, params.geometry, tile);
        if (warp == 1) groups.fetch(0);
#pragma unroll
        for (int i = 0; i < kCopies; ++i) sources[i] = __shfl_sync(kAllLanes, scale_sources[i / 8], i % 8, 8);

#pragma unroll 1
        for (int block = 0; block < k_blocks; ring.advance(params.geometry.stages)) {
            Block* const scales = shared.scales.stages[ring.stage];
            Barrier& full = shared.barriers[ring.stage].full;
            ring.wait_until_empty(shared.barriers);
#pragma unroll
            for (int i = 0; i < kBlocks; ++i) {
                // As TMA's swizzle would place it.
                const uint8_t* to = shared.stages()[ring.stage].a[i][first_row] + (lane % 8 ^ first_row) * 16;
                copy_rows(own, cute::cast_smem_ptr_to_uint(to), sources, batch, rows,
                          (block + i) * kRowBytes + lane % 8 * 16);
                // A block past the end of K is all zeros, under any scale.
                const uint8_t* const from = own.a.at(batch, 0, min(block + i, k_blocks - 1));
#pragma unroll
                for (int j = 0; j < kScaleCopies; ++j)
                    if (scale_row + 64 * j < rows)
                        copy_async(scales[i].rows + scale_row + 64 * j, from + scale_sources[j] * own.a.row_bytes);
            }
            if (const uint32_t i = lane - block % 32; warp == 1 && i < kBlocks) groups.write(scales[i].groups);
            full.hold_for_async_copies();
            __syncwarp();  // Every lane's write and hold comes before the arrival, which may end the phase.
            if (cute::elect_one_sync()) full.arrive();
            if ((block += kBlocks) % 32 == 0 && block < k_blocks && warp == 1) groups.fetch(block);
        }
    }

    DG_DEVICE static void copy_rows(const Params& own, uint32_t to, const uint32_t (&sources)[kCopies], int batch,
                                    int rows, int byte) {
        const int bytes = min(max(own.k - byte, 0), 16);
        const uint8_t* const from = own.data + batch * own.batch_bytes + (bytes ? byte : 0);
#pragma unroll
        for (int i = 0; i < kCopies; ++i) {
            if (i > 0 && i % (Shape::kSwapAB ? 1 : 4) == 0 && 8 * i >= rows) break;
            copy_async_16(to + 8 * i * kRowBytes, from + uint64_t(sources[i]) * uint32_t(own.row_bytes), bytes);
        }
    }
};

}  // namespace deep_gemm
