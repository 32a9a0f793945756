// Scales one block of K's product and adds it to the FP32 total. The FP8 tensor cores' own accumulator truncates,
// so it never holds more than one block.
#pragma once

#include <deep_gemm/gemm/wide_shape.cuh>

namespace deep_gemm {

// Both kinds `load` a stage's scales once, and `promote` each of its steps. `row` is the thread's first row.

// One scale for each row, times one for each run of columns.
template <class Config, int kRowSteps>
struct BlockPromotion {
    using Shape = WideShape<Config>;
    using Values = typename Shape::Values;

    static constexpr bool kReadsStageLate = false;

    float rows[kRowSteps][2], runs[Shape::kRuns];

    DG_DEVICE void load(const typename Shape::StageScales& scales, int row) {
#pragma unroll
        for (int i = 0; i < 2 * kRowSteps; ++i)
            rows[i / 2][i % 2] = scales.rows[row + Shape::slab_row(0, i / 2) + i % 2 * 8];
#pragma unroll
        for (int i = 0; i < Shape::kRuns; ++i) runs[i] = scales.runs[i];
    }

    template <bool kFirst>
    DG_DEVICE void promote(int step, Values& total, Values& partial) const {
#pragma unroll
        for (int i = 0; i < Values::kValues; ++i) {
            const float run = runs[(Shape::step_column(step) + 2 * i) / Shape::kRunColumns];
            total[i] = fmaf(rows[step % kRowSteps][i / 2 % 2] * run, partial[i], kFirst ? 0 : total[i]);
        }
    }
};

// One scale for each row and one for each column. Reading the latter competes with the MMAs for shared memory,
// so as many as fit stay in registers for all of a warpgroup's slabs.
template <class Config, int kRowSteps>
struct ColumnPromotion {
    using Shape = WideShape<Config>;
    using Values = typename Shape::Values;

    static constexpr int kHeld = Config::kHeldColumns / 8;
    static constexpr bool kReadsStageLate = Config::kHeldColumns < Shape::kColumns;
    static_assert(Shape::kColumnSteps == 1);

    float rows[kRowSteps][2];
    float2 held[kHeld];
    const float2* columns;

    DG_DEVICE void load(const typename Shape::StageScales& scales, int row) {
#pragma unroll
        for (int i = 0; i < 2 * kRowSteps; ++i)
            rows[i / 2][i % 2] = scales.rows[row + Shape::slab_row(0, i / 2) + i % 2 * 8];
        columns = reinterpret_cast<const float2*>(scales.runs) + lane_index() % 4;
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

template <class Config, int kRowSteps>
using Promotion = cute::conditional_t<Config::kScaleColumns == 1, ColumnPromotion<Config, kRowSteps>,
                                      BlockPromotion<Config, kRowSteps>>;

}  // namespace deep_gemm
