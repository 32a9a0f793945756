// Applies an activation to the swap-AB tile, and stores it from registers: few rows make few results.
#pragma once

#include <deep_gemm/epilogues/activation_base.cuh>
#include <deep_gemm/epilogues/pair_sum.cuh>
#include <deep_gemm/epilogues/swap_ab_terms.cuh>

namespace deep_gemm {

// What both epilogues below do. Every math warp calls their `store`, which does all its work at the first step.
template <class Config, bool kHasGate>
class SwapAbActivation : public ActivationBase<Config, kHasGate> {
    using Base = ActivationBase<Config, kHasGate>;

protected:
    using Shape = typename Config::Shape;
    using Totals = typename Shape::Values[Shape::kSteps];

    DG_DEVICE SwapAbActivation(const ActivationParams& params, int warp)
        : params_(params), warp_(warp), terms_(params.terms, warp) {}

    DG_DEVICE void activate(const Tile& tile, Totals& totals) const {
#pragma unroll
        for (int step = 0; step < Shape::kSteps; ++step) {
            terms_.apply(tile, step, totals[step]);
            Base::template activate<2>(params_.activation, totals[step], tile.rows);
        }
    }

    // Calls `visit(offset, pair)` for each result that the thread holds of two neighbouring rows in a fragment.
    // The offset is in columns of `d`, from the thread's first.
    template <class Visit>
    DG_DEVICE void for_each_result(const Tile& tile, Totals& totals, int fragment, Visit visit) const {
#pragma unroll
        for (int step = 0; step < Shape::kSteps && column(tile, step) < params_.terms.n; ++step) {
#pragma unroll
            for (int half = 0; half < 2 / Base::kColumnsPerResult; ++half)
                visit(step * Shape::kStepColumns / Base::kColumnsPerResult + 8 * half,
                      float2{totals[step][4 * fragment + 2 * half], totals[step][4 * fragment + 2 * half + 1]});
        }
    }

    // `convert(fragment, row in it)` gives the function that packs a pair of that row and the next into two elements.
    template <class Element, class Convert>
    DG_DEVICE void write(const Tile& tile, Totals& totals, Convert convert) const {
        const int lane = fresh_lane_index(), first_row = lane % 4 * 2, rows = tile.rows - first_row;
        const int64_t pitch = params_.d.row_bytes;
        uint8_t* to = params_.d.row_start(tile.d_batch, tile.row + first_row) +
                      (uint32_t(column(tile, 0)) / Base::kColumnsPerResult + lane / 4) * sizeof(Element);
#pragma unroll
        for (int index = 0; index < Shape::kFragments && 8 * index < tile.rows; ++index, to += 8 * pitch) {
            const auto of_fragment = convert(index, first_row);
            for_each_result(tile, totals, index, [&](int offset, float2 pair) {
                const uint32_t both = of_fragment(pair);
                if (8 * index < rows) reinterpret_cast<Element*>(to)[offset] = both;
                if (8 * index + 1 < rows) reinterpret_cast<Element*>(to + pitch)[offset] = both >> 8 * sizeof(Element);
            });
        }
    }

    const ActivationParams& params_;

private:
    DG_DEVICE int column(const Tile& tile, int step) const { return tile.column + Shape::warp_column(warp_, step); }

    const int warp_;
    SwapAbTerms<Config, kHasGate> terms_;
};

// Casts a tile of 128 results to FP8, with one scale for each row.
template <class Config, bool kHasGate>
class SwapAbCastingEpilogue : public SwapAbActivation<Config, kHasGate> {
    using Base = SwapAbActivation<Config, kHasGate>;
    using Shape = typename Config::Shape;

    static constexpr int kLaneRows = ceil_div(Shape::kRows, 32);
    static_assert(Base::kResults == 128);

public:
    // Magnitudes order as their bits do, with NaN above all. With three sets in turn, one barrier serves a tile.
    struct alignas(16) Shared {
        uint32_t maxima[3][32 * kLaneRows];
    };

    DG_DEVICE static void init(Shared& shared, const ClusterShape&) { shared = {}; }

    DG_DEVICE SwapAbCastingEpilogue(const ActivationParams& params, const Geometry&, Shared& shared, int warp)
        : Base(params, warp), shared_(shared) {}

    DG_DEVICE void store(const Tile& tile, int step, typename Base::Totals& totals) {
        if (step > 0) return;
        Base::activate(tile, totals);
        uint32_t* const maxima = shared_.maxima[turn_];
        share_maxima(tile, totals, maxima);
        named_barrier_sync(32 * Shape::kMathWarps, 0);  // Also orders the last tile's reads before these zeros.
        if (threadIdx.x < Shape::kRows) shared_.maxima[turn_ ? turn_ - 1 : 2][threadIdx.x] = 0;
        turn_ = turn_ == 2 ? 0 : turn_ + 1;

        float inverses[kLaneRows];  // Of the scale of a row for each lane.
#pragma unroll
        for (int i = 0; i < kLaneRows && 32 * i < tile.rows; ++i) {
            const int row = 32 * i + fresh_lane_index();
            const float scale = quantize::block_scale(__uint_as_float(maxima[row]), false);
            if (threadIdx.x < 32 && row < tile.rows) Base::store_scale(this->params_, tile, row, scale);
            inverses[i] = __fdividef(1, scale);
        }
        Base::template write<uint8_t>(tile, totals, [&](int fragment, int row) {
            const auto inverse = [&](int i) {
                return __shfl_sync(kAllLanes, inverses[fragment / 4], fragment % 4 * 8 + i);
            };
            return [x = inverse(row), y = inverse(row + 1)](float2 pair) {
                return quantize::pack_fp8(pair.x * x, pair.y * y, 0, 0);
            };
        });
    }

private:
    // The atomics only take maxima, so their order does not matter.
    DG_DEVICE void share_maxima(const Tile& tile, typename Base::Totals& totals, uint32_t* maxima) const {
        const int lane = fresh_lane_index();
#pragma unroll
        for (int index = 0; index < Shape::kFragments && 8 * index < tile.rows; ++index) {
            float2 two{};
            Base::for_each_result(tile, totals, index, [&](int, float2 pair) {
                two = {quantize::max_magnitude(two.x, pair.x), quantize::max_magnitude(two.y, pair.y)};
            });
            transpose_pair(two.x, two.y, 4);
            float amax = quantize::max_magnitude(two.x, two.y);
#pragma unroll
            for (int lanes = 8; lanes < 32; lanes *= 2)
                amax = quantize::max_magnitude(amax, __shfl_xor_sync(kAllLanes, amax, lanes));
            if (lane < 8) atomicMax(maxima + 8 * index + lane % 4 * 2 + lane / 4, __float_as_uint(amax) & 0x7fffffff);
        }
    }

    Shared& shared_;
    int turn_ = 0;
};

// A narrower tile has only part of a block of scales, so it is stored in BF16. A cluster of two may split its K.
template <class Config, bool kHasGate>
class SwapAbBf16Epilogue : public SwapAbActivation<Config, kHasGate> {
    using Base = SwapAbActivation<Config, kHasGate>;
    using Sum = PairSum<typename Config::Shape>;

public:
    static constexpr bool kSplitK = true;

    using Shared = typename Sum::Shared;

    DG_DEVICE static void init(Shared& shared, const ClusterShape& cluster) {
        if (cluster.k > 1) shared.init();
    }

    DG_DEVICE SwapAbBf16Epilogue(const ActivationParams& params, const Geometry& geometry, Shared& shared, int warp)
        : Base(params, warp), sum_(shared, warp), is_split_(geometry.cluster.k > 1) {}

    DG_DEVICE void store(const Tile& tile, int, typename Base::Totals& totals) {
        if (is_split_ && !sum_.add(totals[0])) return;
        Base::activate(tile, totals);
        Base::template write<uint16_t>(tile, totals, [](int, int) {
            return [](float2 pair) { return pack_pair<Dtype::kBfloat16>(pair.x, pair.y); };
        });
    }

    DG_DEVICE void finish() { sum_.finish(); }

private:
    Sum sum_;
    const bool is_split_;
};

}  // namespace deep_gemm
