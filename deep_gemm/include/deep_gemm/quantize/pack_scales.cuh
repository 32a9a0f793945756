// Packs the exponents of FP32 scales [batch, rows, blocks] four to a word, into column-major [batch, rows, words].
#pragma once

#include <deep_gemm/schedulers/extents.cuh>

namespace deep_gemm::quantize {

// A warp writes one word for each row of its tile. The warps of a thread block take neighbouring words, so that they
// share the cache lines of row-major scales.
template <class Config>
struct PackScales {
    struct Params {
        const uint32_t* scales;
        int64_t batch_stride, row_stride, block_stride;
        uint32_t* packed;
        int64_t pitch;  // From one word of a row to its next.
        int rows, blocks, words;
        int block_k;         // If not 0, the groups divide K into blocks of this length; else they divide the rows.
        GroupLayout layout;  // With null values there are no groups.
    };

    static constexpr int kThreads = 32 * Config::kTileWords;
    static constexpr int kMinBlocks = 4;
    static constexpr int kSharedBytes = 0;

    static DG_DEVICE void run(const Params& params) {
        const uint32_t down = ceil_div(params.rows, Config::kTileRows);
        const uint32_t across = ceil_div(params.words, Config::kTileWords);
        const int top = blockIdx.x % down * Config::kTileRows;
        const int word = blockIdx.x / down % across * Config::kTileWords + warp_index();
        const int64_t batch = blockIdx.x / down / across;

        wait_for_previous_grid();
        allow_next_grid();
        if (word >= params.words) return;
        const Blocks blocks = params.block_k ? blocks_in_groups(params, word) : Blocks{4 * word, 4};
        const uint32_t live = params.layout.values && !params.block_k ? live_rows(params.layout, top) : ~0u;

        uint32_t packed[kRowsPerLane] = {};
#pragma unroll
        for (int i = 0; i < kRowsPerLane; ++i) {
            const int row = row_of(top, i);
            const uint32_t* scales = params.scales + batch * params.batch_stride + row * params.row_stride;
#pragma unroll
            for (int byte = 0; byte < 4; ++byte) {
                const int block = blocks.first + byte;
                if (row < params.rows && (live >> i & 1) && byte < blocks.count && block < params.blocks)
                    packed[i] |= (scales[block * params.block_stride] >> 23 & 0xff) << 8 * byte;
            }
        }

        uint32_t* column = params.packed + (batch * params.words + word) * params.pitch;
#pragma unroll
        for (int i = 0; i < kRowsPerLane; ++i)
            if (row_of(top, i) < params.rows) column[row_of(top, i)] = packed[i];
    }

private:
    static constexpr int kRowsPerLane = Config::kTileRows / 32;

    // Where a word's scales begin, and how many its group has from there on.
    struct Blocks {
        int first, count;
    };

    static DG_DEVICE int row_of(int top, int i) { return top + 32 * i + lane_index(); }

    // Each group starts a new block and a new word. A word that no group owns has no blocks.
    static DG_DEVICE Blocks blocks_in_groups(const Params& params, int word) {
        int blocks_before = 0;
        Extent extent;
        for (ExtentWalk walk(params.layout); walk.next(extent);) {
            const int blocks = ceil_div<uint32_t>(extent.size(), params.block_k), words = ceil_div(blocks, 4);
            const int block_end = blocks_before + warp_running_sum(blocks), word_end = warp_running_sum(words);
            if (const uint32_t reaching = __ballot_sync(kAllLanes, word < word_end)) {
                const int owner = __ffs(reaching) - 1;
                const int skipped = 4 * (word - __shfl_sync(kAllLanes, word_end - words, owner));
                const int count = __shfl_sync(kAllLanes, blocks, owner) - skipped;
                return {__shfl_sync(kAllLanes, block_end, owner) - count, count};
            }
            blocks_before = __shfl_sync(kAllLanes, block_end, 31);
            word -= __shfl_sync(kAllLanes, word_end, 31);
        }
        return {0, 0};
    }

    // Bit i says whether this lane's row i lies in a group.
    static DG_DEVICE uint32_t live_rows(const GroupLayout& layout, int top) {
        uint32_t live = 0;
        Extent extent;
        for (ExtentWalk walk(layout); walk.next(extent);) {
            const bool in_tile = max(extent.begin, top) < min(extent.end, top + Config::kTileRows);
            for (uint32_t lanes = __ballot_sync(kAllLanes, in_tile); lanes; lanes &= lanes - 1) {
                const Extent group = extent.of_lane(__ffs(lanes) - 1);
#pragma unroll
                for (int i = 0; i < kRowsPerLane; ++i)
                    live |= uint32_t(row_of(top, i) >= group.begin && row_of(top, i) < group.end) << i;
            }
        }
        return live;
    }
};

}  // namespace deep_gemm::quantize
