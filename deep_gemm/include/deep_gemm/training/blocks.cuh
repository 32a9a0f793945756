// Rows that are sorted by expert, in blocks of up to 128. Each expert starts a new block, and a CTA takes 128 columns
// of one.
#pragma once

#include <deep_gemm/quantize/patch.cuh>
#include <deep_gemm/tensors.cuh>

namespace deep_gemm::training {

using quantize::kTileSize;
using Patch = quantize::Patch<uint16_t>;

DG_DEVICE void set_row(Patch& patch, int i, uint4 vector) {
    uint32_t* words = patch.words[i];
    words[0] = vector.x, words[1] = vector.y, words[2] = vector.z, words[3] = vector.w;
}

struct alignas(8) Block {
    int first, rows;
};

struct Tiling {
    const Block* blocks;
    int columns;  // A multiple of a patch's.
};

// This CTA's tile. Every thread calls each method.
struct BlockTile {
    int index;  // The block's.
    Block block;
    int column, columns;

    DG_DEVICE explicit BlockTile(const Tiling& tiling) : columns(tiling.columns) {
        const uint32_t across = ceil_div(columns, kTileSize);
        index = blockIdx.x / across, column = blockIdx.x % across * kTileSize;
        const Block own = tiling.blocks[index];
        block = {uniform(own.first), uniform(own.rows)};
    }

    // Row `i` of this thread's patch, and whether the block has it.
    DG_DEVICE int row(int i) const { return block.first + Patch::down() * Patch::kRows + i; }
    DG_DEVICE bool has_row(int i) const { return Patch::down() * Patch::kRows + i < block.rows; }

    // Eight lanes each read a value for one of the rows that they share, and `of_row` hands those round.
    template <class T>
    DG_DEVICE T read(const T* values) const {
        const int i = threadIdx.x % Patch::kRows;
        return has_row(i) ? values[row(i)] : 0;
    }

    template <class T>
    static DG_DEVICE T of_row(T value, int i) {
        return __shfl_sync(kAllLanes, value, i, Patch::kRows);
    }

    // Row `i` of the patch comes from row `source(i)` of a BF16 matrix with aligned rows. The rest of the tile is
    // zeros.
    template <class Source>
    DG_DEVICE Patch load(const uint8_t* data, int64_t row_bytes, Source source) const {
        const int left = column + Patch::across() * Patch::kColumns;
        Patch patch{quantize::SourceTile{}};
#pragma unroll
        for (int i = 0; i < Patch::kRows; ++i) {
            const uint8_t* from = data + source(i) * row_bytes + 2 * left;
            if (has_row(i) && left < columns) set_row(patch, i, *reinterpret_cast<const uint4*>(from));
        }
        return patch;
    }

    DG_DEVICE Patch load(const uint8_t* data, int64_t row_bytes) const {
        return load(data, row_bytes, [&](int i) { return row(i); });
    }
};

}  // namespace deep_gemm::training
