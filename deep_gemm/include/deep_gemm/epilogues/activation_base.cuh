// What the epilogues that apply an activation share.
#pragma once

#include <deep_gemm/epilogues/activation_function.cuh>
#include <deep_gemm/epilogues/epilogue.cuh>
#include <deep_gemm/quantize/elements.cuh>

namespace deep_gemm {

struct ActivationParams {
    Matrix d;  // Only its address and strides count. Rows are whole vectors of 16 bytes.
    Scales scales;
    ColumnTerms terms;
    Activation activation;
};

template <class Config, bool kHasGate>
struct ActivationBase : EpilogueDefaults {
    static constexpr bool kGated = kHasGate;
    static constexpr int kColumnsPerResult = kGated ? 2 : 1, kResults = Config::Shape::kColumns / kColumnsPerResult;

    using Params = ActivationParams;

    DG_DEVICE static void prefetch(const Params& params, const Tile& tile, float4& sink) {
        params.terms.prefetch<Config>(tile, sink);
    }

protected:
    // Replaces each gate, or each value if there are none, by its result. A thread holds runs of kRun gates.
    // Only the first `live` of the wgmma's N count.
    template <int kRun, class Values>
    DG_DEVICE static void activate(const Activation& activation, Values& values, int live) {
        if constexpr (kGated) {
            activation.with_gated_function([&](auto function) {
#pragma unroll
                for (int i = 0; i < Values::kValues && i / 8 * 16 < live; ++i)
                    if (i / kRun % 2 == 0) values[i] = function(values[i], values[i + kRun]);
            });
        } else {
#pragma unroll
            for (float& value : values.values) value = Activation::squared_relu(value);
        }
    }

    DG_DEVICE static void store_scale(const Params& params, const Tile& tile, int row, float scale) {
        params.scales.write(tile.d_batch, tile.row + row, tile.column / (kBlockK * kColumnsPerResult), scale);
    }
};

}  // namespace deep_gemm
