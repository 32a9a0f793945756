// The producer warp that copies a tile's live rows of `a` one by one, from wherever they lie, and brings all the
// scales.
#pragma once

#include <deep_gemm/loaders/scale_loader.cuh>

namespace deep_gemm {

// A stage's other rows keep what they held, which reaches only rows of the product that nobody stores.
// The scales of `a` are FP32.
template <class Config>
struct GatherLoader : NoScales {
    using Shape = typename Config::Shape;
    using Block = BlockScales<Config>;

    static constexpr int kWarps = 1, kBlocks = Shape::kStageBlocks, kRowBytes = Config::FormatA::kRowBytes;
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
    struct Factors {
        float2 pairs[Shape::kRows / 8];
        float groups[2];  // Of its two columns.

        DG_DEVICE void load(const Geometry&, SharedStorage<Config>& shared, uint32_t stage, int block, int warp) {
            const Block& from = shared.scales.stages[stage][uint32_t(block) % kBlocks];
#pragma unroll
            for (int i = 0; i < Shape::kRows / 8; ++i)
                pairs[i] = reinterpret_cast<const float2*>(from.rows)[4 * i + lane_index() % 4];
            groups[0] = from.groups[Block::group_of(Shape::warp_column(warp, 0))];
            groups[1] = Block::kGated ? from.groups[1] : groups[0];
        }

        DG_DEVICE float promote(int i, float partial, float total) const {
            return fmaf((i % 2 ? pairs[i / 4].y : pairs[i / 4].x) * groups[i / 2 % 2], partial, total);
        }
    };

    DG_DEVICE static int first_row(const Tile&) { return 0; }

    DG_DEVICE static void run(const GemmParams<Config>& params, SharedStorage<Config>& shared, const Tile&, int) {
        wait_for_previous_grid();
        allow_next_grid();
        RingCursor ring;
        for (uint32_t index = 0;; shared.queue.release(index++)) {
            const Tile& tile = shared.queue.wait(index);
            if (tile.rows == Tile::kNoMore) break;
            load(params, shared, tile, ring);
        }
    }

private:
    static constexpr int kRowsPerLane = ceil_div(Shape::kRows, 32);

    DG_DEVICE static void load(const GemmParams<Config>& params, SharedStorage<Config>& shared, const Tile& tile,
                               RingCursor& ring) {
        const Params& own = params.scales;
        const int rows = uniform(tile.rows), k_blocks = uniform(tile.k_blocks), batch = uniform(tile.a_batch);
        uint32_t sources[kRowsPerLane];  // Of rows `lane`, `lane + 32` and so on. Spare ones repeat the last.
#pragma unroll
        for (int i = 0; i < kRowsPerLane; ++i) {
            const int row = tile.row + min(32 * i + lane_index(), rows - 1);
            sources[i] = own.sources ? own.sources[row] : row;
        }
        GroupScaleStream<Config> groups(own.b, params.geometry, tile);
#pragma unroll 1
        for (int block = 0; block < k_blocks; block += kBlocks, ring.advance(params.geometry.stages)) {
            if (block % 32 == 0) groups.fetch(block);
            Block* const scales = shared.scales.stages[ring.stage];
            Barrier& full = shared.barriers[ring.stage].full;
            ring.wait_until_empty(shared.barriers);
            copy_rows(own, shared.stages()[ring.stage].a, sources, batch, rows, block);
#pragma unroll
            for (int i = 0; i < kBlocks; ++i)  // A block past the end of K is all zeros, under any scale.
                copy_scales(own.a, scales[i].rows, sources, batch, rows, min(block + i, k_blocks - 1));
            if (const uint32_t i = lane_index() - block % 32; i < kBlocks) groups.write(scales[i].groups);
            full.hold_for_async_copies();
            __syncwarp();  // Every lane's write and hold comes before the arrival, which may end the phase.
            if (cute::elect_one_sync()) full.arrive();
        }
    }

    // Eight lanes take a row's 128 bytes, and place them as TMA's swizzle would.
    DG_DEVICE static void copy_rows(const Params& own, void* stage, const uint32_t (&sources)[kRowsPerLane], int batch,
                                    int rows, int block) {
        const uint32_t lane = fresh_lane_index(), first_byte = block * kRowBytes + lane % 8 * 16;
        const uint32_t to = cute::cast_smem_ptr_to_uint(stage) + lane / 8 * kRowBytes + (lane % 8 ^ lane / 8) * 16;
#pragma unroll
        for (int i = 0; i < kBlocks; ++i) {
            const int byte = first_byte + i * kRowBytes, bytes = min(max(own.k - byte, 0), 16);
            const uint8_t* const from = own.data + batch * own.batch_bytes + (bytes ? byte : 0);
#pragma unroll
            for (int row = 0; row < Shape::kRows; row += 4) {
                if (row % (Shape::kRows < 64 ? 4 : 16) == 0 && row >= rows) break;
                const uint32_t source = __shfl_sync(kAllLanes, sources[row / 32], row % 32 + lane / 8);
                copy_async_16((to ^ row % 8 * 16) + (i * Shape::kRows + row) * kRowBytes,
                              from + uint64_t(source) * uint32_t(own.row_bytes), bytes);
            }
        }
    }

    DG_DEVICE static void copy_scales(const Scales& scales, float* to, const uint32_t (&sources)[kRowsPerLane],
                                      int batch, int rows, int block) {
        const uint8_t* const first = scales.at(batch, 0, block);
#pragma unroll
        for (int i = 0; i < kRowsPerLane; ++i) {
            const int row = 32 * i + lane_index();
            if (row < rows) copy_async(to + row, first + sources[i] * scales.row_bytes);
        }
    }
};

}  // namespace deep_gemm
