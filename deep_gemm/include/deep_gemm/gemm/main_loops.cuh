// The two ways to walk a tile's K. Each fills the first `kRowSteps` slabs of `totals`, and calls
// `vacate(begin, end)` before it overwrites those steps, so that the previous tile can leave.
#pragma once

#include <deep_gemm/gemm/promotion.cuh>
#include <deep_gemm/gemm/stage_reader.cuh>

namespace deep_gemm {

// FP8: each block of K is multiplied on its own, then scaled and added.
template <class Config, int kRowSteps>
struct ScaledLoop {
    using Shape = WideShape<Config>;
    using Values = typename Shape::Values;
    using Promotion = cute::conditional_t<Config::kScaleColumns == 1, ColumnPromotion<Config, kRowSteps>,
                                          BlockPromotion<Config, kRowSteps>>;

    static constexpr int kSteps = kRowSteps * Shape::kColumnSteps, kPartials = Config::kPartials;

    StageReader<Config>& reader;
    Values (&totals)[Shape::kSteps];
    int scale_row;

    template <class Vacate>
    DG_DEVICE void run(int k_blocks, Vacate vacate) {
        // The previous tile leaves in the shadow of this one's first MMAs.
        multiply<1, true>([&](int step) { vacate(step, step == kSteps - 1 ? Shape::kSteps : step + 1); });
        multiply_rest<Config::kUnroll>(k_blocks - 1);
    }

    template <int kBlocks>
    DG_DEVICE void multiply_rest(int k_blocks) {
#pragma unroll 1
        for (; k_blocks >= kBlocks; k_blocks -= kBlocks) multiply<kBlocks, false>([](int) {});
        if constexpr (kBlocks > 1) multiply_rest<kBlocks / 2>(k_blocks);
    }

    // With two partials, each step is promoted while the next one's MMA runs. With one, other warpgroups fill the gap.
    template <int kBlocks, bool kFirst, class Meanwhile>
    DG_DEVICE void multiply(Meanwhile meanwhile) {
        constexpr int kLag = kPartials - 1, kCount = kBlocks * kSteps;
        // Two warpgroups of several steps each have no time to wait for a stage between two MMAs: they do so under one.
        constexpr bool kLooksAhead = kSteps > 1;
        Values partials[kPartials];
        Promotion promotions[kBlocks];
        uint32_t stages[kBlocks] = {};
        const auto load_scales = [&](int block) { promotions[block].load(reader.scales(stages[block]), scale_row); };
        const auto acquire = [&](int block) {
            stages[block] = reader.acquire();
            if (kPartials == 1) load_scales(block);
        };
#pragma unroll
        for (int i = 0; i < kCount + kLag; ++i) {
            if (i < kCount) {
                const int block = i / kSteps, step = i % kSteps;
                if (kLooksAhead ? i == 0 : step == 0) acquire(block);
                start(stages[block], step, partials[i % kPartials]);
                if (step == 0 && kPartials > 1) load_scales(block);
                meanwhile(step);
                if (kLooksAhead && step == kSteps - 1 && block + 1 < kBlocks) acquire(block + 1);
            }
            if (i >= kLag) {
                const int block = (i - kLag) / kSteps, step = (i - kLag) % kSteps;
                Values& partial = partials[(i - kLag) % kPartials];
                i < kCount ? cute::warpgroup_wait<kLag>() : cute::warpgroup_wait<0>();
                partial.pin();
                if (step == kSteps - 1 && !Promotion::kReadsStageLate) reader.release(stages[block]);
                promotions[block].template promote<kFirst>(step, totals[step], partial);
                if (step == kSteps - 1 && Promotion::kReadsStageLate) reader.release(stages[block]);
            }
        }
    }

    DG_DEVICE void start(uint32_t stage, int step, Values& partial) {
        partial.pin();
        cute::warpgroup_arrive();
        partial.template multiply<Config::kRowBytes>(reader.a(stage, step), reader.b(stage, step));
        cute::warpgroup_commit_batch();
    }
};

// BF16: the tensor cores keep the whole sum.
template <class Config, int kRowSteps>
struct PlainLoop {
    using Shape = WideShape<Config>;

    static constexpr int kSteps = kRowSteps * Shape::kColumnSteps;

    StageReader<Config>& reader;
    typename Shape::Values (&totals)[Shape::kSteps];
    int scale_row;

    template <class Vacate>
    DG_DEVICE void run(int k_blocks, Vacate vacate) {
        vacate(0, Shape::kSteps);
        uint32_t in_flight = start(false);
#pragma unroll 1
        for (int block = 1; block < k_blocks; ++block) {
            const uint32_t next = start(true);
            cute::warpgroup_wait<1>();
            reader.release(in_flight);
            in_flight = next;
        }
        cute::warpgroup_wait<0>();
        reader.release(in_flight);
        pin();
    }

    DG_DEVICE uint32_t start(bool add) {
        const uint32_t stage = reader.acquire();
        pin();
        cute::warpgroup_arrive();
#pragma unroll
        for (int step = 0; step < kSteps; ++step)
            totals[step].template multiply_bf16<Config::kTransposedA, Config::kTransposedB>(reader.a(stage, step),
                                                                                            reader.b(stage, step), add);
        cute::warpgroup_commit_batch();
        return stage;
    }

    DG_DEVICE void pin() {
#pragma unroll
        for (int step = 0; step < kSteps; ++step) totals[step].pin();
    }
};

}  // namespace deep_gemm
