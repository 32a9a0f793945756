// Casts the weights of all experts, or their transposes, to FP8 in 128x128 blocks.
//
// An expert's rows are one part, or two: its gates and its up values. Each part starts a new block.
#pragma once

#include <deep_gemm/mxfp4.cuh>
#include <deep_gemm/training/tile_cast.cuh>

namespace deep_gemm::training {

// Fills the shared tile under one scale, which it returns.
template <class Words>
DG_DEVICE float fill_square(const typename TileCast<Words>::Patch& patch, bool transposes, bool power_of_two) {
    using Cast = TileCast<Words>;
    uint32_t word = 0;
#pragma unroll
    for (const auto& row : patch.words) {
#pragma unroll
        for (const uint32_t next : row) word = Words::max_magnitude(word, next);
    }
    if constexpr (Cast::Patch::kPerWord == 2) word = Words::max_magnitude(word, word >> 16);
    // As integers, magnitudes keep their order, and a NaN is above them all.
    uint32_t bits = __reduce_max_sync(kAllLanes, __float_as_uint(Words::element(word, 0)) & 0x7fffffff);
    float* maxima = dynamic_shared<typename Cast::Shared>().scaler.cells[0];
    if (lane_index() == 0) maxima[threadIdx.x / 32] = __uint_as_float(bits);
    __syncthreads();  // Orders the warps' maxima before their reduction.
    bits = __reduce_max_sync(kAllLanes, __float_as_uint(maxima[threadIdx.x % (Cast::kThreads / 32)]));

    const float scale = quantize::block_scale(__uint_as_float(bits), power_of_two), r = __frcp_rn(scale);
    const quantize::LineValues multipliers{r, r, r, r, r, r, r, r};
    if (transposes) {
        Cast::template fill_tile<true, false>(patch, multipliers);
    } else {
        Cast::template fill_tile<false, false>(patch, multipliers);
    }
    return scale;
}

// A format says how a thread loads its patch from the tile at (`row`, `column`) of a part.
template <class W>
struct Floats {
    using Words = W;

    static constexpr bool kFrozen = false;

    static DG_DEVICE auto load(const quantize::Source& part, int row, int column) {
        return typename TileCast<Words>::Patch(part.tile(row, column));
    }
};

// BF16 holds every E4M3 value. `Codes::load` gives eight of them, from a row and a column of the part.
template <class Codes>
struct Frozen {
    using Words = quantize::Bf16Words;

    static constexpr bool kFrozen = true;

    template <class RowScale>
    static DG_DEVICE Patch load(const quantize::Source& part, int row, int column, RowScale row_scale) {
        row += Patch::down() * Patch::kRows, column += Patch::across() * Patch::kColumns;
        Patch patch{quantize::SourceTile{}};
        const bool has_rows = row < part.rows;  // Both sizes are multiples of a patch's.
        const float scales = has_rows ? row_scale(row + threadIdx.x % Patch::kRows) : 0;
        uint2 codes[Patch::kRows] = {};
        if (has_rows && column < part.columns) {
#pragma unroll
            for (int i = 0; i < Patch::kRows; ++i) codes[i] = Codes::load(part, row, i, column);
        }
#pragma unroll
        for (int i = 0; i < Patch::kRows; ++i) {
            const float scale = BlockTile::of_row(scales, i);
#pragma unroll
            for (int w = 0; w < Patch::kWords; ++w) {
                const uint16_t two = (w < 2 ? codes[i].x : codes[i].y) >> (w % 2 * 16);
                uint32_t halves;
                asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(two));
                patch.words[i][w] = pack_pair<Dtype::kBfloat16>(scale * quantize::Fp16Words::element(halves, 0),
                                                                scale * quantize::Fp16Words::element(halves, 1));
            }
        }
        return patch;
    }
};

struct E4m3Bytes {
    static DG_DEVICE uint2 load(const quantize::Source& part, int top, int i, int column) {
        return *reinterpret_cast<const uint2*>(part.address + (top + i) * part.row_stride + column);
    }
};

// The row stride is that of a unit's eight rows.
struct Mxfp4Units {
    static DG_DEVICE uint2 load(const quantize::Source& part, int top, int i, int column) {
        const Mxfp4Unit& unit =
            reinterpret_cast<const Mxfp4Unit*>(part.address + top / 8 * part.row_stride)[column / 128];
        const int group = column / 32 % 4;
        const Mxfp4Table table(unit.exponents[i] >> (8 * group) & 0xff);
        const uint2 words = reinterpret_cast<const uint2*>(&unit.codes[group][i])[column / 8 % 2];
        const uint2 left = table.expand(words.x), right = table.expand(words.y);
        return column % 32 < 16 ? uint2{left.x, right.x} : uint2{left.y, right.y};
    }
};

// The grid is the tiles of a part, by parts, by experts.
template <class Config>
struct CastWeights {
    using Format = typename Config::Format;
    using Cast = TileCast<typename Format::Words>;

    struct Strides {
        int64_t expert, part;

        DG_DEVICE int64_t offset() const { return blockIdx.z * expert + blockIdx.y * part; }
    };

    struct Params {
        quantize::Source source;  // The first part of the first expert.
        quantize::Destination data;
        float* scales;
        Strides source_strides, data_strides, scale_strides;
        Scales row_scales, block_scales;  // A frozen weight has one of these.
        int scale_down, scale_across;     // Strides, by the source's tiles.
        int transposes;
        int pads;  // Whether a part's last tile fills its 128 columns of `data`.
    };

    static constexpr int kThreads = Cast::kThreads;
    static constexpr int kMinBlocks = Cast::kMinBlocks;
    static constexpr int kSharedBytes = Cast::kSharedBytes;

    static DG_DEVICE void run(const Params& params) {
        quantize::Source part = params.source;
        part.address += params.source_strides.offset();
        const quantize::TileIndex counts{ceil_div<uint32_t>(part.rows, kTileSize),
                                         ceil_div<uint32_t>(part.columns, kTileSize)};
        const auto [down, across] = quantize::locate_tile(blockIdx.x, counts);
        const int row = down * kTileSize, column = across * kTileSize;
        const bool transposes = params.transposes;

        wait_for_previous_grid();
        allow_next_grid();
        float scale;
        if constexpr (Format::kFrozen) {
            const Scales &of_rows = params.row_scales, &of_blocks = params.block_scales;
            const float old = of_blocks.read(of_blocks.at(blockIdx.z, blockIdx.y * counts.down + down, across));
            const Patch patch = Format::load(part, row, column, [&](int own) {
                return of_rows.read(of_rows.at(blockIdx.z, blockIdx.y * part.rows + own, 0));
            });
            // A power of two rounds nothing again, unless the rows have other scales.
            scale = old * fill_square<typename Format::Words>(patch, transposes, true);
        } else {
            scale = fill_square<typename Format::Words>(Format::load(part, row, column), transposes, false);
        }
        if (threadIdx.x == 0)
            params.scales[params.scale_strides.offset() + down * params.scale_down + across * params.scale_across] =
                scale;

        const quantize::Destination data = params.data.at(0, params.data_strides.offset());
        const int rows = part.rows - row, columns = part.columns - column;
        dynamic_shared<typename Cast::Shared>().tile.store(transposes ? data.at(column, row) : data.at(row, column),
                                                           transposes ? columns : rows,
                                                           params.pads  ? kTileSize
                                                           : transposes ? rows
                                                                        : columns);
    }
};

}  // namespace deep_gemm::training
