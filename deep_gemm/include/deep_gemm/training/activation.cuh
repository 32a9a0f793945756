// The activation between an expert's two products, and its derivative, each inside the casts that follow it.
#pragma once

#include <deep_gemm/ptx/copy.cuh>
#include <deep_gemm/training/derivatives.cuh>
#include <deep_gemm/training/tile_cast.cuh>

namespace deep_gemm::training {

// The first product: BF16 [rows, inner] or, with the gates first, [rows, 2 * inner].
template <bool kGated>
struct PreActivations {
    Patch gate, up;

    DG_DEVICE PreActivations(const uint8_t* data, const BlockTile& at)
        : gate(kGated ? at.load(data, 4 * at.columns) : Patch{quantize::SourceTile{}}),
          up(at.load(data + kGated * 2 * at.columns, (1 + kGated) * 2 * at.columns)) {}

    // Of element `e` in word `w` of row `i`.
    template <class Function>
    DG_DEVICE auto apply(Function function, int i, int w, int e) const {
        using Words = quantize::Bf16Words;
        return function(kGated ? Words::element(gate.words[i][w], e) : 0, Words::element(up.words[i][w], e));
    }
};

DG_DEVICE uint32_t pack_bf16(float low, float high) { return pack_pair<Dtype::kBfloat16>(low, high); }

template <class Config>
struct Activate {
    struct Params {
        Tiling tiling;
        const uint8_t* pre;
        Activation activation;
        Rows rows;
    };

    static constexpr int kThreads = Patch::kThreads;
    static constexpr int kMinBlocks = Config::kGated ? 3 : 4;
    static constexpr int kSharedBytes = Bf16Cast::kSharedBytes;

    static DG_DEVICE void run(const Params& params) {
        wait_for_previous_grid();
        allow_next_grid();
        const BlockTile at(params.tiling);
        if (at.block.rows == 0) return;
        PreActivations<Config::kGated> pre(params.pre, at);
        with_slopes<Config::kGated>(params.activation, [&](auto function) {
#pragma unroll
            for (int i = 0; i < Patch::kRows; ++i) {
#pragma unroll
                for (int w = 0; w < Patch::kWords; ++w)
                    pre.up.words[i][w] =
                        pack_bf16(pre.apply(function, i, w, 0).value, pre.apply(function, i, w, 1).value);
            }
        });
        params.rows.store(pre.up, at, at.column);
    }
};

// A third patch would not fit in registers. Each thread touches only its own vectors here, so no barrier is needed.
struct SharedPatches {
    uint4 vectors[Patch::kRows][Patch::kThreads];

    DG_DEVICE uint4& row(int i) { return vectors[i][threadIdx.x]; }

    // Starts to bring what `BlockTile::load` would.
    DG_DEVICE void fetch(const uint8_t* data, const BlockTile& at) {
        const int left = at.column + Patch::across() * Patch::kColumns;
#pragma unroll
        for (int i = 0; i < Patch::kRows; ++i) {
            const bool live = at.has_row(i) && left < at.columns;
            const int64_t element = live ? int64_t(at.row(i)) * at.columns + left : 0;
            copy_async_16(cute::cast_smem_ptr_to_uint(&row(i)), data + 2 * element, live ? 16 : 0);
        }
    }

    DG_DEVICE Patch read() {
        Patch patch{quantize::SourceTile{}};
#pragma unroll
        for (int i = 0; i < Patch::kRows; ++i) set_row(patch, i, row(i));
        return patch;
    }
};

// In `rows` and `columns`, the up values start at the first multiple of 128 after the gates.
template <class Config>
struct ActivateBackward {
    static constexpr bool kGated = Config::kGated;

    struct Params {
        Tiling tiling;
        const uint8_t* pre;
        const uint8_t* grad;   // BF16 [rows, inner]: that of the activation, were its routing weight 1.
        const float* factors;  // [rows]: the routing weights.
        float* dots;           // [rows, tiles across]: each tile's part of a routing weight's gradient.
        Activation activation;
        Rows rows;        // The gradient of `pre`.
        Columns columns;  // The same.
        Columns activated;
    };

    struct Shared {
        Bf16Cast::Shared cast;  // First, where the casts look for it.
        SharedPatches patches;
        float dots[Patch::kAcross][kTileSize + 1];
    };

    static constexpr int kThreads = Patch::kThreads;
    static constexpr int kMinBlocks = 2;
    static constexpr int kSharedBytes = sizeof(Shared);

    static DG_DEVICE void run(const Params& params) {
        wait_for_previous_grid();
        allow_next_grid();
        const BlockTile at(params.tiling);
        if (at.block.rows == 0) return;
        Shared& shared = dynamic_shared<Shared>();
        shared.patches.fetch(params.grad, at);
        const float factors = at.read(params.factors);
        PreActivations<kGated> pre(params.pre, at);
        wait_for_async_copies();

        // The function is chosen for each row. Before a single choice, the compiler would widen both whole patches.
#pragma unroll
        for (int i = 0; i < Patch::kRows; ++i) {
            const float factor = at.of_row(factors, i);
            float& dot = shared.dots[Patch::across()][Patch::down() * Patch::kRows + i];
            with_slopes<kGated>(params.activation, [&](auto function) {
                dot = differentiate(function, i, factor, pre, shared.patches.row(i));
            });
        }
        __syncthreads();  // Orders the patches' dot products before their sums.
        const int across = ceil_div(at.columns, kTileSize);
        if (const int row = threadIdx.x; row < at.block.rows) {
            float sum = 0;
#pragma unroll
            for (int i = 0; i < Patch::kAcross; ++i) sum += shared.dots[i][row];
            params.dots[int64_t(at.block.first + row) * across + at.column / kTileSize] = sum;
        }

        if constexpr (kGated) store(params, pre.gate, at, at.column);
        store(params, pre.up, at, at.column + kGated * across * kTileSize);
        params.activated.store(shared.patches.read(), at, at.column);
    }

private:
    // Replaces row `i` of `pre` by its gradient, and `grad` by the activation. Returns their dot product.
    template <class Function>
    static DG_DEVICE float differentiate(Function function, int i, float factor, PreActivations<kGated>& pre,
                                         uint4& grad) {
        uint32_t words[] = {grad.x, grad.y, grad.z, grad.w};
        float dot = 0;
#pragma unroll
        for (int w = 0; w < Patch::kWords; ++w) {
            Slopes two[2];
#pragma unroll
            for (int e = 0; e < 2; ++e) {
                const Slopes slopes = pre.apply(function, i, w, e);
                const float incoming = quantize::Bf16Words::element(words[w], e), weighted = factor * incoming;
                dot = fmaf(incoming, slopes.value, dot);
                two[e] = {slopes.value, weighted * slopes.gate, weighted * slopes.up};
            }
            words[w] = pack_bf16(two[0].value, two[1].value);
            if constexpr (kGated) pre.gate.words[i][w] = pack_bf16(two[0].gate, two[1].gate);
            pre.up.words[i][w] = pack_bf16(two[0].up, two[1].up);
        }
        grad = {words[0], words[1], words[2], words[3]};
        return dot;
    }

    static DG_DEVICE void store(const Params& params, const Patch& patch, const BlockTile& at, int column) {
        params.rows.store(patch, at, column);
        params.columns.store(patch, at, column);
    }
};

}  // namespace deep_gemm::training
