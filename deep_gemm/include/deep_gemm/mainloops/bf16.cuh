// BF16: the tensor cores keep the whole sum.
#pragma once

#include <deep_gemm/mainloops/stage_reader.cuh>

namespace deep_gemm {

template <class Config, int kRowSteps = Config::Shape::kRowSteps>
struct Bf16Loop {
    using Shape = typename Config::Shape;
    using Short = Bf16Loop<Config, 1>;

    static constexpr int kSteps = kRowSteps * Shape::kColumnSteps;

    LoopState<Config> state;

    template <class StorePrevious>
    DG_DEVICE void run(int k_blocks, StorePrevious store_previous) {
        store_previous(0, Shape::kSteps);
        if (k_blocks == 0) return;
        uint32_t in_flight = start(false);
#pragma unroll 1
        for (int block = 1; block < k_blocks; ++block) {
            const uint32_t next = start(true);
            cute::warpgroup_wait<1>();
            state.reader.release(in_flight);
            in_flight = next;
        }
        cute::warpgroup_wait<0>();
        state.reader.release(in_flight);
        fence_operand();
    }

    DG_DEVICE uint32_t start(bool add) {
        const uint32_t stage = state.reader.acquire();
        fence_operand();
        cute::warpgroup_arrive();
#pragma unroll
        for (int step = 0; step < kSteps; ++step)
            state.totals[step].template multiply_bf16<Config::FormatA::kTransposed, Config::FormatB::kTransposed>(
                state.reader.a(stage, step), state.reader.b(stage, step), add);
        cute::warpgroup_commit_batch();
        return stage;
    }

    DG_DEVICE void fence_operand() {
#pragma unroll
        for (int step = 0; step < kSteps; ++step) state.totals[step].fence_operand();
    }
};

}  // namespace deep_gemm
