// Casts a tile that is in registers to the operands of a step's products.
//
// All threads call each function. Each has a barrier before it fills the shared tile and another before it stores it,
// so one may follow another at once.
#pragma once

#include <deep_gemm/quantize/cast.cuh>
#include <deep_gemm/training/blocks.cuh>

namespace deep_gemm::training {

template <class W>
struct WordsConfig {
    using Words = W;
};

template <class Words>
using TileCast = quantize::Cast<WordsConfig<Words>>;
using Bf16Cast = TileCast<quantize::Bf16Words>;

// For a product that sums over features: [rows, width], with column-major scales for blocks of 1x128.
struct Rows {
    uint8_t* data;  // Null if it is not wanted.
    float* scales;
    int width, scale_pitch;

    DG_DEVICE void store(const Patch& patch, const BlockTile& at, int column) const {
        if (!data) return;
        auto& shared = dynamic_shared<Bf16Cast::Shared>();
        const quantize::Scales layout{
            .address = scales, .line_stride = 1, .segment_stride = scale_pitch, .length_log2 = 7};
        const quantize::Source bounds{.rows = at.block.first + at.block.rows, .columns = width};
        Bf16Cast::fill_tile<false, true>(
            patch, shared.scaler.multipliers<true>(patch, layout, bounds, at.block.first, column));
        shared.tile.store(quantize::Destination{data, width}.at(at.block.first, column), at.block.rows, kTileSize);
    }
};

// For a product that sums over an expert's rows: [width, length], where each block has 128 columns, with zeros past
// its rows. The scales are column-major, one for each feature of a block.
struct Columns {
    uint8_t* data;  // Null if it is not wanted.
    float* scales;
    int width, length;

    DG_DEVICE void store(const Patch& patch, const BlockTile& at, int column) const {
        if (!data) return;
        const quantize::Scales layout{.address = scales, .line_stride = 1, .segment_stride = width, .length_log2 = 7};
        const quantize::Source bounds{.rows = length, .columns = width};
        auto& scaler = dynamic_shared<Bf16Cast::Shared>().scaler;
        Bf16Cast::fill_tile<true, false>(
            patch, scaler.multipliers<false>(patch, layout, bounds, at.index * kTileSize, column));
        const quantize::Destination corner = quantize::Destination{data, length}.at(column, at.index * kTileSize);
        dynamic_shared<Bf16Cast::Shared>().tile.store(corner, kTileSize, kTileSize);
    }
};

}  // namespace deep_gemm::training
