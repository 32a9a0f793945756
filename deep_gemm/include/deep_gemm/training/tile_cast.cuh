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
// its rows. The scales are column-major.
struct Columns {
    uint8_t* data;  // Null if it is not wanted.
    float* scales;
    int width, length;

    // With a scale for each feature.
    DG_DEVICE void store(const Patch& patch, const BlockTile& at, int column) const {
        if (!data) return;
        const quantize::Scales layout{.address = scales, .line_stride = 1, .segment_stride = width, .length_log2 = 7};
        const quantize::Source bounds{.rows = length, .columns = width};
        auto& scaler = dynamic_shared<Bf16Cast::Shared>().scaler;
        Bf16Cast::fill_tile<true, false>(
            patch, scaler.multipliers<false>(patch, layout, bounds, at.index * kTileSize, column));
        store_tile(at, column);
    }

    // With a scale for the whole tile.
    DG_DEVICE void store_square(const Patch& patch, const BlockTile& at, int column) const {
        if (!data) return;
        const float scale = fill_square<quantize::Bf16Words>(patch, true, false);
        if (threadIdx.x == 0) scales[int64_t(at.index) * (width / kTileSize) + column / kTileSize] = scale;
        store_tile(at, column);
    }

private:
    DG_DEVICE void store_tile(const BlockTile& at, int column) const {
        const quantize::Destination corner = quantize::Destination{data, length}.at(column, at.index * kTileSize);
        dynamic_shared<Bf16Cast::Shared>().tile.store(corner, kTileSize, kTileSize);
    }
};

}  // namespace deep_gemm::training
