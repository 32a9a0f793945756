// Applies an activation to the swap-AB tile, and stores it from registers: few rows make few results.
#pragma once

#include <deep_gemm/epilogues/activation_base.cuh>

namespace deep_gemm {

// A tile of 128 results is cast to FP8, with one scale for each row. A narrower one has only part of a block of scales,
// so it is stored in BF16.
template <class Config, bool kHasGate>
class SwapAbActivationEpilogue : public ActivationBase<Config, kHasGate> {
    using Base = ActivationBase<Config, kHasGate>;
    using Shape = typename Config::Shape;
    using Values = typename Shape::Values;
    using Base::kColumnsPerResult, Base::kResults;

    static constexpr bool kCasts = kResults == 128;

    // Magnitudes order as their bits do, with NaN above all. Tiles alternate, so that one barrier serves each.
    struct alignas(16) Maxima {
        uint32_t bits[2][Shape::kRows][Shape::kMathWarps];
    };

public:
    using Shared = cute::conditional_t<kCasts, Maxima, Nothing>;

    DG_DEVICE SwapAbActivationEpilogue(const ActivationParams& params, const Geometry&, Shared& shared, int warp)
        : params_(params), shared_(shared), warp_(warp) {}

    // Every math warp calls this. It does all its work at the first step.
    DG_DEVICE void store(const Tile& tile, int step, Values (&totals)[Shape::kSteps]) {
        if (step > 0) return;
#pragma unroll
        for (int i = 0; i < Shape::kSteps; ++i) {
            if (!params_.terms.are_trivial<Config>())
                params_.terms.apply<Config, kHasGate>(totals[i], tile.b_batch, column(tile, i), tile.rows);
            Base::template activate<2>(params_.activation, totals[i], tile.rows);
        }
        if constexpr (kCasts) share_maxima(tile, totals);
#pragma unroll
        for (int i = 0; i < Shape::kRows / 4 && i / 2 * 8 < tile.rows; ++i) {
            if (row(i) >= tile.rows) continue;
            uint8_t* const to = params_.d.row_start(tile.d_batch, tile.row + row(i));
            if constexpr (kCasts) {
                const float scale = quantize::block_scale(largest(row(i)), false), inverse = __fdividef(1, scale);
                if (threadIdx.x < 4) Base::store_scale(params_, tile, row(i), scale);
                for_each_result(tile, totals, i,
                                [&](int at, float x) { to[at] = quantize::pack_fp8(x * inverse, 0, 0, 0); });
            } else {
                for_each_result(tile, totals, i, [&](int at, float x) {
                    reinterpret_cast<uint16_t*>(to)[at] = pack_pair<Dtype::kBfloat16>(x, 0);
                });
            }
        }
    }

private:
    DG_DEVICE int column(const Tile& tile, int step) const { return tile.column + Shape::warp_column(warp_, step); }

    // A thread holds two of each eight rows.
    DG_DEVICE static int row(int i) { return i / 2 * 8 + lane_index() % 4 * 2 + i % 2; }

    // Calls `visit(column of d, value)` for what the thread holds of `row(i)`.
    template <class Visit>
    DG_DEVICE void for_each_result(const Tile& tile, Values (&totals)[Shape::kSteps], int i, Visit visit) const {
#pragma unroll
        for (int step = 0; step < Shape::kSteps; ++step) {
            if (column(tile, step) >= params_.terms.n) break;
#pragma unroll
            for (int half = 0; half < 2 / kColumnsPerResult; ++half)
                visit(column(tile, step) / kColumnsPerResult + 8 * half + lane_index() / 4,
                      totals[step][i / 2 * 4 + 2 * half + i % 2]);
        }
    }

    DG_DEVICE void share_maxima(const Tile& tile, Values (&totals)[Shape::kSteps]) {
        parity_ ^= 1;
#pragma unroll
        for (int i = 0; i < Shape::kRows / 4 && i / 2 * 8 < tile.rows; ++i) {
            float amax = 0;
            for_each_result(tile, totals, i, [&](int, float x) { amax = quantize::max_magnitude(amax, x); });
#pragma unroll
            for (int lanes = 4; lanes < 32; lanes *= 2)
                amax = quantize::max_magnitude(amax, __shfl_xor_sync(kAllLanes, amax, lanes));
            if (lane_index() < 4) shared_.bits[parity_][row(i)][warp_] = __float_as_uint(amax) & 0x7fffffff;
        }
        named_barrier_sync(32 * Shape::kMathWarps, 0);  // Every warp reads what the others wrote.
    }

    DG_DEVICE float largest(int of_row) const {
        uint32_t bits = 0;
#pragma unroll
        for (const uint32_t of_warp : shared_.bits[parity_][of_row]) bits = max(bits, of_warp);
        return __uint_as_float(bits);
    }

    const ActivationParams& params_;
    Shared& shared_;
    const int warp_;
    int parity_ = 0;
};

}  // namespace deep_gemm
