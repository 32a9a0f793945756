// Scales one block of K's product and adds it to the FP32 total. The FP8 tensor cores' own accumulator truncates,
// so it never holds more than one block.
#pragma once

#include <deep_gemm/loaders/scale_loader.cuh>

namespace deep_gemm {

// Both kinds `load` a stage's scales once, and `promote` each of its steps. `row` is the thread's first row.

// One scale for each row, times one for each group of columns.
template <class Config, int kRowSteps>
struct BlockPromotion {
    using Shape = typename Config::Shape;
    using Values = typename Shape::Values;

    static constexpr bool kReadsStageLate = false;

    float rows[kRowSteps][2], groups[BlockScales<Config>::kGroups];

    template <class Block>
    DG_DEVICE void load(const Block& scales, int row) {
#pragma unroll
        for (int i = 0; i < 2 * kRowSteps; ++i)
            rows[i / 2][i % 2] = scales.rows[row + Shape::step_row(0, i / 2) + i % 2 * 8];
#pragma unroll
        for (int i = 0; i < BlockScales<Config>::kGroups; ++i) groups[i] = scales.groups[i];
    }

    template <bool kFirst>
    DG_DEVICE void promote(int step, Values& total, Values& partial) const {
#pragma unroll
        for (int i = 0; i < Values::kValues; ++i) {
            const float group = groups[BlockScales<Config>::group_of(Shape::step_column(step) + 2 * i)];
            total[i] = fmaf(BlockScales<Config>::product(rows[step % kRowSteps][i / 2 % 2], group), partial[i],
                            kFirst ? 0 : total[i]);
        }
    }
};

// One scale for each row and one for each column. Reading the latter competes with the wgmmas for shared memory,
// so those of kHeldColumns stay in registers for all of a warpgroup's steps.
template <class Config, int kRowSteps, int kHeldColumns>
struct ColumnPromotion {
    using Shape = typename Config::Shape;
    using Values = typename Shape::Values;

    static constexpr int kHeld = kHeldColumns / 8;
    static constexpr bool kReadsStageLate = kHeldColumns < Shape::kColumns;
    static_assert(Shape::kColumnSteps == 1);

    float rows[kRowSteps][2];
    float2 held[kHeld];
    const float2* columns;

    DG_DEVICE void load(const BlockScales<Config>& scales, int row) {
#pragma unroll
        for (int i = 0; i < 2 * kRowSteps; ++i)
            rows[i / 2][i % 2] = scales.rows[row + Shape::step_row(0, i / 2) + i % 2 * 8];
        columns = reinterpret_cast<const float2*>(scales.groups) + lane_index() % 4;
#pragma unroll
        for (int i = 0; i < kHeld; ++i) held[i] = columns[4 * i];
    }

    template <bool kFirst>
    DG_DEVICE void promote(int step, Values& total, Values& partial) const {
#pragma unroll
        for (int i = 0; i < Values::kValues; ++i) {
            const float2 pair = i / 4 < kHeld ? held[i / 4 % kHeld] : columns[i / 4 * 4];
            total[i] = fmaf(partial[i] * rows[step][i / 2 % 2], i % 2 ? pair.y : pair.x, kFirst ? 0 : total[i]);
        }
    }
};

template <class Config, int kRowSteps, int kHeldColumns>
using Promotion =
    cute::conditional_t<Config::FormatB::kScaleRows == 1, ColumnPromotion<Config, kRowSteps, kHeldColumns>,
                        BlockPromotion<Config, kRowSteps>>;

}  // namespace deep_gemm
