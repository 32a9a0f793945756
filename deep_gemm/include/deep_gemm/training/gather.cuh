// Gathers each expert's tokens, or their gradients, and casts them along features, along tokens or both ways.
#pragma once

#include <deep_gemm/training/tile_cast.cuh>

namespace deep_gemm::training {

template <class Config>
struct Gather {
    struct Params {
        Tiling tiling;
        const uint8_t* x;  // BF16.
        int64_t row_bytes;
        const int* sources;    // Each row's place in `x`. Null if they are in order.
        const float* factors;  // Null, or what multiplies each row on its way to `columns`.
        Rows rows;
        Columns columns;
    };

    static constexpr int kThreads = Patch::kThreads;
    static constexpr int kMinBlocks = quantize::kThreadsPerSm / kThreads;
    static constexpr int kSharedBytes = Bf16Cast::kSharedBytes;

    static DG_DEVICE void run(const Params& params) {
        wait_for_previous_grid();
        allow_next_grid();
        const BlockTile at(params.tiling);
        if (at.block.rows == 0) return;
        const int source = params.sources ? at.read(params.sources) : at.row(threadIdx.x % Patch::kRows);
        const float factor = params.factors ? at.read(params.factors) : 1;
        Patch patch = at.load(params.x, params.row_bytes, [&](int i) { return at.of_row(source, i); });

        params.rows.store(patch, at, at.column);
        if (params.factors) weigh(patch, factor);
        params.columns.store(patch, at, at.column);
    }

private:
    static DG_DEVICE void weigh(Patch& patch, float factors) {
        using Words = quantize::Bf16Words;
#pragma unroll
        for (int i = 0; i < Patch::kRows; ++i) {
            const float factor = BlockTile::of_row(factors, i);
#pragma unroll
            for (uint32_t& word : patch.words[i])
                word = pack_pair<Dtype::kBfloat16>(factor * Words::element(word, 0), factor * Words::element(word, 1));
        }
    }
};

}  // namespace deep_gemm::training
