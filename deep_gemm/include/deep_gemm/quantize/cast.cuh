// Casts a matrix, its transpose or both to block-scaled FP8, reading it once.
//
// The kernel is bound by memory with instructions to spare, so the shape of the blocks is a launch argument and one
// kernel for each input type serves every cast.
#pragma once

#include <deep_gemm/quantize/block_scales.cuh>
#include <deep_gemm/quantize/byte_tile.cuh>

namespace deep_gemm::quantize {

struct CastOutput {
    Destination data;  // A null address skips this output.
    Scales scales;
};

template <class Config>
struct Cast {
    using Words = typename Config::Words;
    using Patch = quantize::Patch<typename Words::Bits>;

    struct Params {
        Source source;
        TileIndex tile_counts;
        CastOutput straight, transposed;
    };

    struct Shared {
        ByteTile<Patch> tile;
        BlockScaler<Words> scaler;
    };

    static constexpr int kThreads = Patch::kThreads;
    static constexpr int kMinBlocks = kThreadsPerSm / kThreads;
    static constexpr int kSharedBytes = sizeof(Shared);

    static DG_DEVICE void run(const Params& params) {
        const TileIndex index = locate_tile(blockIdx.x, params.tile_counts);
        const int64_t row = int64_t(index.down) * kTileSize, column = int64_t(index.across) * kTileSize;
        const SourceTile source = params.source.tile(row, column);
        ByteTile<Patch>& tile = dynamic_shared<Shared>().tile;

        wait_for_previous_grid();
        allow_next_grid();
        const Patch patch(source);

        if (params.straight.data.address) {
            cast<false>(patch, params.straight.scales, params.source, row, column);
            tile.store(params.straight.data.at(row, column), source.rows, source.columns);
        }
        // The scaler's barriers order the reads of the store above before the tile is filled again.
        if (params.transposed.data.address) {
            cast<true>(patch, params.transposed.scales, params.source, row, column);
            tile.store(params.transposed.data.at(column, row), source.columns, source.rows);
        }
    }

    template <bool kTransposed>
    static DG_DEVICE void cast(const Patch& patch, const Scales& scales, const Source& source, int64_t row,
                               int64_t column) {
        BlockScaler<Words>& scaler = dynamic_shared<Shared>().scaler;
        if (scales.along_rows) {
            fill_tile<kTransposed, true>(patch, scaler.template multipliers<true>(patch, scales, source, row, column));
        } else {
            fill_tile<kTransposed, false>(patch,
                                          scaler.template multipliers<false>(patch, scales, source, row, column));
        }
    }

    template <bool kTransposed, bool kAlongRows>
    static DG_DEVICE void fill_tile(const Patch& patch, const LineValues& multipliers) {
        constexpr int kOutputRows = kTransposed ? Patch::kColumns : Patch::kRows;
        constexpr int kOutputWords = (kTransposed ? Patch::kRows : Patch::kColumns) / 4;
        ByteTile<Patch>& tile = dynamic_shared<Shared>().tile;
#pragma unroll
        for (int r = 0; r < kOutputRows; ++r) {
            const auto scaled = [&](int c) {
                const int i = kTransposed ? c : r, j = kTransposed ? r : c;
                const float value = Words::element(patch.words[i][j / Patch::kPerWord], j % Patch::kPerWord);
                return __fmul_rn(value, multipliers.values[kAlongRows ? i : j]);
            };
            uint32_t words[kOutputWords];
#pragma unroll
            for (int w = 0; w < kOutputWords; ++w) {
                words[w] = pack_fp8(scaled(4 * w), scaled(4 * w + 1), scaled(4 * w + 2), scaled(4 * w + 3));
            }
            if constexpr (kTransposed) {
                tile.put_column(r, words);
            } else {
                tile.put_row(r, words);
            }
        }
    }
};

}  // namespace deep_gemm::quantize
