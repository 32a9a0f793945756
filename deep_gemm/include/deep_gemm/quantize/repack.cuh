// Copies an FP8 operand of logical shape [rows, K] into a K-major buffer that TMA can read. It writes whole tiles along
// K, with zeros where the source ends.
#pragma once

#include <deep_gemm/quantize/byte_tile.cuh>
#include <deep_gemm/schedulers/extents.cuh>

namespace deep_gemm::quantize {

// Groups along K. Each starts a new block of scales, and each block gets a column of tiles in the destination.
struct KGroups {
    GroupLayout layout;  // With null values there are no groups.
    int block_k;

    // The tile of `block` that begins at `row`. It is empty if no group owns that block. A whole warp runs this.
    DG_DEVICE SourceTile tile(Source source, int64_t row, uint32_t block) const {
        Extent extent;
        for (ExtentWalk walk(layout); walk.next(extent);) {
            const uint32_t blocks = ceil_div<uint32_t>(extent.size(), block_k), end = warp_running_sum(blocks);
            if (const uint32_t reaching = __ballot_sync(kAllLanes, block < end)) {
                const int owner = __ffs(reaching) - 1;
                const int64_t first = int64_t(block - __shfl_sync(kAllLanes, end - blocks, owner)) * block_k;
                const Extent group = extent.of_lane(owner);
                source.address += group.begin * source.column_stride;
                source.columns = first + block_k < group.size() ? first + block_k : group.size();
                return source.tile(row, first);
            }
            block -= __shfl_sync(kAllLanes, end, 31);
        }
        source.columns = 0;
        return source.tile(row, 0);
    }
};

template <class Config>
struct Repack {
    using Patch = quantize::Patch<uint8_t>;

    struct Params {
        Source source;
        int64_t batch_stride;
        KGroups groups;
        Destination destination;  // The matrices of a batch follow one another.
        TileIndex tile_counts;    // For one matrix.
    };

    static constexpr int kThreads = Patch::kThreads;
    static constexpr int kMinBlocks = kThreadsPerSm / kThreads;
    static constexpr int kSharedBytes = sizeof(ByteTile<Patch>);

    static DG_DEVICE void run(const Params& params) {
        const uint32_t tiles = params.tile_counts.down * params.tile_counts.across, batch = blockIdx.x / tiles;
        const TileIndex index = locate_tile(blockIdx.x % tiles, params.tile_counts);
        const int64_t row = int64_t(index.down) * kTileSize, column = int64_t(index.across) * kTileSize;
        Source matrix = params.source;
        matrix.address += batch * params.batch_stride;
        ByteTile<Patch>& tile = dynamic_shared<ByteTile<Patch>>();

        wait_for_previous_grid();
        allow_next_grid();
        const SourceTile source =
            params.groups.layout.values ? params.groups.tile(matrix, row, index.across) : matrix.tile(row, column);

        // Loads run along whichever dimension is dense.
        const bool transposes = source.row_stride == 1 && source.column_stride != 1;
        const Patch patch(transposes ? source.transposed() : source);
        if (transposes) {
            put_transposed(tile, patch);
        } else {
#pragma unroll
            for (int i = 0; i < Patch::kRows; ++i) tile.put_row(i, patch.words[i]);
        }
        tile.store(params.destination.at(batch * matrix.rows + row, column), remaining(row, matrix.rows), kTileSize);
    }

private:
    static DG_DEVICE void put_transposed(ByteTile<Patch>& tile, const Patch& patch) {
#pragma unroll
        for (int j = 0; j < Patch::kColumns; ++j) {
            tile.put_column(j, {column_bytes(patch, 0, j), column_bytes(patch, 4, j)});
        }
    }

    // Column `j` of four rows. Neighbouring columns share the first two permutations.
    static DG_DEVICE uint32_t column_bytes(const Patch& patch, int top, int j) {
        const uint32_t interleave = j % 4 < 2 ? 0x5140 : 0x7362;
        const uint32_t upper = __byte_perm(patch.words[top][j / 4], patch.words[top + 1][j / 4], interleave);
        const uint32_t lower = __byte_perm(patch.words[top + 2][j / 4], patch.words[top + 3][j / 4], interleave);
        return __byte_perm(upper, lower, j % 2 == 0 ? 0x5410 : 0x7632);
    }
};

}  // namespace deep_gemm::quantize
