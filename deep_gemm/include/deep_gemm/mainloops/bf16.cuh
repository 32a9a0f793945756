// BF16: the tensor cores keep the whole sum, or that of each segment of K.
#pragma once

#include <deep_gemm/mainloops/stage_reader.cuh>
#include <deep_gemm/schedulers/scheduler.cuh>

namespace deep_gemm {

// With several segments, the bits are those of a cluster that splits K as many ways.
template <class Config, int kSegments, int kRowSteps = Config::Shape::kRowSteps>
struct Bf16Loop {
    using Shape = typename Config::Shape;
    using Values = typename Shape::Values;
    using Short = Bf16Loop<Config, kSegments, 1>;

    static constexpr int kSteps = kRowSteps * Shape::kColumnSteps;
    static_assert(kSegments == 1 || kSteps == 1);

    LoopState<Config> state;

    template <class StorePrevious>
    DG_DEVICE void run(int k_blocks, StorePrevious store_previous) {
        store_previous(0, Shape::kSteps);
        if (k_blocks == 0) return;
        if constexpr (kSegments == 1) return multiply(k_blocks, state.totals);
        state.totals[0] = {};
#pragma unroll 1
        for (int segment = 1, begin = 0; segment <= kSegments; ++segment) {
            const int end = min(split_k_begin<Config>(k_blocks, segment, kSegments), k_blocks);
            multiply(end - begin, &state.partial);
#pragma unroll
            for (int i = 0; i < Values::kValues; ++i) state.totals[0][i] += state.partial[i];
            begin = end;
        }
    }

    DG_DEVICE void multiply(int k_blocks, Values* sums) {
        uint32_t in_flight = start(false, sums);
#pragma unroll 1
        for (int block = 1; block < k_blocks; ++block) {
            const uint32_t next = start(true, sums);
            cute::warpgroup_wait<1>();
            state.reader.release(in_flight);
            in_flight = next;
        }
        cute::warpgroup_wait<0>();
        state.reader.release(in_flight);
        fence_operand(sums);
    }

    DG_DEVICE uint32_t start(bool add, Values* sums) {
        const uint32_t stage = state.reader.acquire();
        fence_operand(sums);
        cute::warpgroup_arrive();
#pragma unroll
        for (int step = 0; step < kSteps; ++step)
            sums[step].template multiply_bf16<Config::FormatA::kTransposed, Config::FormatB::kTransposed>(
                state.reader.a(stage, step), state.reader.b(stage, step), add);
        cute::warpgroup_commit_batch();
        return stage;
    }

    DG_DEVICE static void fence_operand(Values* sums) {
#pragma unroll
        for (int step = 0; step < kSteps; ++step) sums[step].fence_operand();
    }
};

}  // namespace deep_gemm
