// What an epilogue offers, and the terms that any of them may apply to each column of the product.
#pragma once

#include <deep_gemm/tensors.cuh>
#include <deep_gemm/tiles/tile.cuh>

namespace deep_gemm {

// An epilogue has `Params`, and may override what is here. Each math warp makes one from
// `(params, geometry, shared, warp)`, and calls `store(tile, step, totals)` for each step of each tile in turn.
struct EpilogueDefaults {
    // Whether a cluster may divide a tile's K. In the standard kernel it then has no other tile.
    static constexpr bool kSplitK = false;
    static constexpr bool kGated = false;  // See `kGateRun`.

    using Shared = Nothing;

    // One thread calls each of these, at the start.
    template <class Shared>
    DG_DEVICE static void init(Shared&, const ClusterShape&) {}
    template <class Params>
    DG_DEVICE static void prefetch_descriptors(const Params&) {}

    // The loader's warp calls the first for each stage of a tile, and the second after the last.
    template <class Params>
    DG_DEVICE static void on_load(const Params&, const Tile&, int blocks_left) {}
    template <class Params>
    DG_DEVICE static void prefetch(const Params&, const Tile&, float4& sink) {}

    // A whole warp calls this for a row of padding.
    template <class Params>
    DG_DEVICE static void zero_row(const Params&, int row) {}

    DG_DEVICE void finish() {}
};

// `alpha * scale * product + bias`, with a scale and a bias for each row of each matrix of `b`.
struct ColumnTerms {
    Matrix bias;    // May be null.
    Scales scales;  // Likewise. Only FP8 kernels for groups of rows read them.
    float alpha;
    int n;

    template <class Config>
    static constexpr bool kHasScales = Config::Scheduler::kRaggedRows && !Config::FormatB::kPacked;

    template <class Config>
    DG_DEVICE bool are_trivial() const {
        return !bias.data && !(kHasScales<Config> && scales.data);
    }

    // Applies them to the columns of four neighbouring rows of `b`.
    template <class Config>
    DG_DEVICE float4 apply(float4 x, int batch, int row) const {
        static_assert(!kHasScales<Config>);
        const float4 y = four_biases(batch, row);
        return {fmaf(alpha, x.x, y.x), fmaf(alpha, x.y, y.y), fmaf(alpha, x.z, y.z), fmaf(alpha, x.w, y.w)};
    }

    // Applies them to a step of the tile that starts at `column`. In the standard tile they pass through `buffer`,
    // which the warp has to itself, from the lanes that read them to those that hold their columns.
    template <class Config, bool kGated, class Values>
    DG_DEVICE void apply(Values& values, int batch, int column, void* buffer, int lane) const {
        const auto each_column = [&](auto read_four, auto combine) {
            __syncwarp();  // The buffer's last contents have been read.
#pragma unroll 1
            for (int i = lane; i < Values::kValues / 2; i += 32)
                static_cast<float4*>(buffer)[i] = read_four(b_row<kGated>(column + 4 * i, n));
            __syncwarp();
#pragma unroll
            for (int i = 0; i < Values::kValues; ++i) {
                const float2 pair = static_cast<const float2*>(buffer)[i / 4 * 4 + lane % 4];
                values[i] = combine(values[i], i % 2 ? pair.y : pair.x);
            }
        };
        if (kHasScales<Config> && scales.data)
            each_column([&](int row) { return four_scales(batch, row); },
                        [](float x, float y) { return __fmul_rn(x, y); });
        if (bias.data || alpha != 1)
            each_column([&](int row) { return four_biases(batch, row); },
                        [&](float x, float y) { return fmaf(alpha, x, y); });
    }

    // Starts a tile's terms on their way to L1 while its last stages travel. A whole warp calls this.
    template <class Config>
    DG_DEVICE void prefetch(const Tile& tile, float4& sink) const {
        if (Config::Scheduler::kGroupsAlongK || are_trivial<Config>()) return;
        for_each_eighth_row_of_b<Config>(tile, n, [&](int row) {
            if (bias.data) load_to_l1(bias.at(tile.b_batch, 0, row), sink);
            if (kHasScales<Config> && scales.data) load_to_l1(scales.at(tile.b_batch, row, 0), sink);
        });
    }

private:
    // With no bias, the value whose addition changes no bit of anything.
    DG_DEVICE float4 four_biases(int batch, int row) const {
        return bias.data ? bias.load(batch, 0, row, n) : float4{-0.0f, -0.0f, -0.0f, -0.0f};
    }

    DG_DEVICE float4 four_scales(int batch, int row) const {
        return scales.read_four(scales.at(batch, row, 0), n - row);
    }
};

}  // namespace deep_gemm
