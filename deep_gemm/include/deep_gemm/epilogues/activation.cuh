// Applies an activation to the FP32 products and casts it to FP8, with one scale for each row of 128 results. The
// products never reach memory.
#pragma once

#include <deep_gemm/epilogues/activation_base.cuh>
#include <deep_gemm/epilogues/pair_maxima.cuh>

namespace deep_gemm {

// In the standard tile, four lanes hold a row between them. A tile of only 64 results has the others beside it, in the
// other CTA of its cluster.
template <class Config, bool kHasGate>
class ActivationEpilogue : public ActivationBase<Config, kHasGate> {
    using Base = ActivationBase<Config, kHasGate>;
    using Shape = typename Config::Shape;
    using Values = typename Shape::Values;
    using Totals = Values[Shape::kSteps];
    using Pair = PairMaxima<Shape::kMathWarps>;
    using Base::kColumnsPerResult, Base::kResults;

    static constexpr int kRowSteps = Shape::kRowSteps, kRowLanes = kResults / 16;
    static constexpr int kPitch = kResults + 16;  // The padding spreads rows over the banks.
    static constexpr bool kPaired = kResults == 64;
    static_assert(kResults * kRowSteps == 128);

public:
    struct Shared {
        alignas(16) uint8_t rows[Shape::kMathWarps][kWarpRows][kPitch];
        cute::conditional_t<kPaired, typename Pair::Shared, Nothing> pair;
    };

    DG_DEVICE static void init(Shared& shared, const ClusterShape&) {
        if constexpr (kPaired) shared.pair.init();
    }

    DG_DEVICE ActivationEpilogue(const ActivationParams& params, const Geometry&, Shared& shared, int warp)
        : params_(params), shared_(shared), warp_(warp) {}

    // Does all its work at the first step, while all the totals are still whole.
    DG_DEVICE void store(const Tile& tile, int step, Totals& totals) {
        const int results = (params_.terms.n - tile.column) / kColumnsPerResult;
        if (step > 0 || tile.rows <= first_row(0) || (!kPaired && results <= 0)) return;
        const int lane = fresh_lane_index();
#pragma unroll
        for (int i = 0; i < Shape::kSteps; ++i) {
            if (i % kRowSteps > 0 && tile.rows <= first_row(i)) continue;
            if (!params_.terms.are_trivial<Config>())
                params_.terms.apply<Config, kHasGate>(totals[i], tile.b_batch, tile.column + Shape::step_column(i),
                                                      shared_.rows[warp_], lane);
            Base::template activate<4>(params_.activation, totals[i], Shape::kStepColumns);
        }
        float maxima[kRowSteps][2];
#pragma unroll
        for (int i = 0; i < 2 * kRowSteps; ++i) maxima[i / 2][i % 2] = largest(totals, i / 2, i % 2, results);
        if constexpr (kPaired) pair_.combine(shared_.pair, warp_, lane, maxima);
#pragma unroll
        for (int i = 0; i < kRowSteps; ++i)
            if (!kPaired || (tile.rows > first_row(i) && results > 0)) write(tile, totals, i, maxima[i], results, lane);
    }

private:
    DG_DEVICE int first_row(int step) const { return warp_ * kWarpRows + Shape::step_row(0, step); }

    // The lane holds two of each eight results of a row.
    DG_DEVICE static float result(Totals& totals, int row_step, int half, int eighth, int i) {
        const int index = 4 * kColumnsPerResult * eighth + 2 * half + i;
        return totals[row_step + index / Values::kValues][index % Values::kValues];
    }

    // Only the first `results`, a multiple of 32, exist.
    DG_DEVICE static float largest(Totals& totals, int row_step, int half, int results) {
        float amax = 0;
#pragma unroll
        for (int first = 0; first < kResults; first += 32) {
            float of_run = amax;
#pragma unroll
            for (int i = 0; i < 8; ++i)
                of_run = quantize::max_magnitude(of_run, result(totals, row_step, half, first / 8 + i / 2, i % 2));
            if ((!kPaired && first == 0) || first < results) amax = of_run;  // A needless test would spill.
        }
        amax = quantize::max_magnitude(amax, __shfl_xor_sync(kAllLanes, amax, 1));
        return quantize::max_magnitude(amax, __shfl_xor_sync(kAllLanes, amax, 2));
    }

    DG_DEVICE void write(const Tile& tile, Totals& totals, int step, const float (&maxima)[2], int results, int lane) {
        uint8_t (*const buffer)[kPitch] = shared_.rows[warp_];
        const int rows = tile.rows - first_row(step);
        const bool has_scales = !kPaired || cute::block_rank_in_cluster() == 0;
        __syncwarp();  // The buffer's last contents have been read.
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            const int row = lane / 4 + 8 * half;
            const float scale = quantize::block_scale(maxima[half], false), inverse = __fdividef(1, scale);
#pragma unroll
            for (int i = 0; i < kResults / 8; ++i)
                reinterpret_cast<uint16_t*>(buffer[row])[4 * i + lane % 4] = quantize::pack_fp8(
                    result(totals, step, half, i, 0) * inverse, result(totals, step, half, i, 1) * inverse, 0, 0);
            if (has_scales && lane % 4 == 0 && row < rows)
                Base::store_scale(params_, tile, first_row(step) + row, scale);
        }
        __syncwarp();
        const int end = lane % kRowLanes * 16 < results ? min(rows, kWarpRows) : 0;
#pragma unroll 1
        for (int row = lane / kRowLanes; row < end; row += 32 / kRowLanes) {
            uint8_t* to =
                params_.d.row_start(tile.d_batch, tile.row + first_row(step) + row) + tile.column / kColumnsPerResult;
            reinterpret_cast<uint4*>(to)[lane % kRowLanes] =
                reinterpret_cast<const uint4*>(buffer[row])[lane % kRowLanes];
        }
    }

    const ActivationParams& params_;
    Shared& shared_;
    const int warp_;
    Pair pair_;
};

}  // namespace deep_gemm
