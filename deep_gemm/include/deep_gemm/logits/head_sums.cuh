// From a tile's products to its logits: the sum over heads of weight * max(0, product).
//
// The four lanes of a quad hold different heads of the same two keys. Each adds up its own heads in order, and the
// quad then forms (a + b) + (c + d). So a logit's bits do not depend on `kRows`, or on its place in a tile.
#pragma once

#include <deep_gemm/ptx/wgmma.cuh>

namespace deep_gemm::logits {

template <int kRows, int kHeads>
class HeadSums {
    static constexpr int kFragments = kHeads / 8;  // Of the accumulator, for each row.
    static_assert(kRows == 1 || kRows == 2 || kRows == 4);

public:
    // A lane ends with the results of one row, for `kResults` keys that are eight apart. With a single row, two lanes
    // end with the same result.
    static constexpr int kResults = kRows == 4 ? 2 : 1;
    DG_DEVICE static int result_row() { return lane_index() % kRows; }
    DG_DEVICE static int first_result_key() { return lane_index() / 4 + lane_index() % 4 / kRows % 2 * 8; }

    DG_DEVICE explicit HeadSums(const float* weights) {
#pragma unroll
        for (int i = 0; i < kRows * kFragments; ++i)
            weights_[i] = reinterpret_cast<const float2*>(weights)[4 * i + lane_index() % 4];
    }

    DG_DEVICE void add_own_heads(const Accumulator<kRows * kHeads>& products) {
#pragma unroll
        for (int i = 0; i < kRows * kFragments; ++i) {
            const int row = i % kRows, step = i / kRows;
            const float4 x = products.fragment(row * kFragments + step);
            const float2 weight = weights_[row * kFragments + step];
            sums_[row] = add(add(step ? sums_[row] : 0, weight.x, x.x), weight.y, x.y);
            sums_[kRows + row] = add(add(step ? sums_[kRows + row] : 0, weight.x, x.z), weight.y, x.w);
        }
    }

    DG_DEVICE void add_across_quad() {
        trade<2 * kRows>(1);
        trade<kRows>(2);
    }

    DG_DEVICE float result(int index) const { return sums_[index] / 2; }

private:
    // Twice max(0, product), which `result` halves. An addition runs at twice the rate of a maximum.
    DG_DEVICE static float add(float sum, float weight, float product) {
        return fmaf(weight, product + fabsf(product), sum);
    }

    // Of each pair of sums, a lane completes one and its partner the other: half the shuffles of a plain butterfly.
    template <int kSums>
    DG_DEVICE void trade(int lane_bit) {
        const bool keeps_odd = lane_index() & lane_bit;
#pragma unroll
        for (int i = 0; i < kSums; i += 2) {
            const float even = sums_[i], odd = sums_[kSums > 1 ? i + 1 : i];
            sums_[i / 2] = (keeps_odd ? odd : even) + __shfl_xor_sync(kAllLanes, keeps_odd ? even : odd, lane_bit);
        }
    }

    float2 weights_[kRows * kFragments];
    float sums_[2 * kRows] = {};  // Every row of the first key, then of the second.
};

}  // namespace deep_gemm::logits
