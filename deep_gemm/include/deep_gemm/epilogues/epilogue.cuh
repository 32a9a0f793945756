// What an epilogue offers, and the terms that any of them may apply to each column of the product.
#pragma once

#include <deep_gemm/tensors.cuh>
#include <deep_gemm/tiles/tile.cuh>

namespace deep_gemm {

// An epilogue has `Params`, and may override what is here. Each math warp makes one from
// `(params, geometry, shared, warp)`, and calls `store(tile, step, totals)` for each step of each tile in turn.
struct EpilogueDefaults {
    static constexpr bool kSplitK = false;  // The cluster divides one tile's K, and a CTA has no other tile.
    static constexpr bool kGated = false;   // See `kGateRun`.

    using Shared = Nothing;

    // One thread calls each of these, at the start.
    template <class Shared>
    DG_DEVICE static void init(Shared&, const ClusterShape&) {}
    template <class Params>
    DG_DEVICE static void prefetch_descriptors(const Params&) {}

    // The loader's warp calls this for each stage of a tile.
    template <class Params>
    DG_DEVICE static void prefetch(const Params&, const Tile&, int blocks_left) {}

    // A whole warp calls this for a row of padding.
    template <class Params>
    DG_DEVICE static void zero_row(const Params&, int row) {}

    DG_DEVICE void finish() {}
};

// `alpha * scale * product + bias`, with a scale and a bias for each row of each matrix of `b`.
struct ColumnTerms {
    Matrix bias;    // May be null.
    Scales scales;  // Likewise. Only kernels for experts read them.
    float alpha;
    int n;

    struct Four {
        float4 factors, biases;

        DG_DEVICE float4 apply(float4 x) const {
            return {fmaf(factors.x, x.x, biases.x), fmaf(factors.y, x.y, biases.y), fmaf(factors.z, x.z, biases.z),
                    fmaf(factors.w, x.w, biases.w)};
        }
    };

    template <class Config>
    static constexpr bool kHasScales = Config::Scheduler::kRaggedRows;

    template <class Config>
    DG_DEVICE bool are_trivial() const {
        return !bias.data && !(kHasScales<Config> && scales.data);
    }

    // Those of four neighbouring rows of `b`. With no bias, the value whose addition changes no bit of anything.
    template <class Config>
    DG_DEVICE Four load(int batch, int row) const {
        Four four{{alpha, alpha, alpha, alpha}, {-0.0f, -0.0f, -0.0f, -0.0f}};
        if (bias.data) four.biases = bias.load(batch, 0, row, n);
        if (kHasScales<Config> && scales.data) {
            float4& x = four.factors;
#pragma unroll 1
            for (int i = 3; i >= 0; --i)
                x = {alpha * scales.read(scales.at(batch, min(row + i, n - 1), 0)), x.x, x.y, x.z};
        }
        return four;
    }

    // Applies them to one step of the standard tile. They pass through `buffer`, which the warp has to itself, from the
    // lanes that read them to those that hold their columns.
    template <class Config, bool kGated, class Values>
    DG_DEVICE void apply(Values& values, int batch, int column, void* buffer, int lane) const {
        constexpr int kFours = Values::kValues / 2;
        float4* const fours = static_cast<float4*>(buffer);
#pragma unroll 1
        for (int i = lane; i < kFours; i += 32) {
            const Four four = load<Config>(batch, b_row<kGated>(column + 4 * i, n));
            fours[i] = four.biases;
            if (kHasScales<Config>) fours[kFours + i] = four.factors;
        }
        __syncwarp();
#pragma unroll
        for (int i = 0; i < Values::kValues; ++i) {
            const float2* pair = static_cast<const float2*>(buffer) + i / 4 * 4 + lane % 4;
            const float2 bias = pair[0], factor = kHasScales<Config> ? pair[2 * kFours] : float2{alpha, alpha};
            values[i] = i % 2 ? fmaf(factor.y, values[i], bias.y) : fmaf(factor.x, values[i], bias.x);
        }
    }

    // Starts a tile's terms on their way to L1 while its first stage travels. A whole warp calls this.
    template <class Config, bool kGated>
    DG_DEVICE void prefetch(const Tile& tile, int blocks_left) const {
        if (!kHasScales<Config> || blocks_left != tile.k_blocks - 1 || are_trivial<Config>()) return;
        const int row = b_row<kGated>(min(tile.column + 8 * lane_index() % Config::Shape::kColumns, n - 1), n);
        if (bias.data) prefetch_to_l1(bias.at(tile.b_batch, 0, row));
        if (scales.data) prefetch_to_l1(scales.at(tile.b_batch, row, 0));
    }
};

}  // namespace deep_gemm
