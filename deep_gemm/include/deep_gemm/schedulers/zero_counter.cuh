// Zeroes the counter with which the CTAs of the next grid claim their tiles.
#pragma once

#include <deep_gemm/common.cuh>

namespace deep_gemm {

template <class Config>
struct ZeroCounter {
    struct Params {
        int* counter;
    };

    static constexpr int kThreads = 32, kMinBlocks = 1, kSharedBytes = 0;

    static DG_DEVICE void run(const Params& params) {
        wait_for_previous_grid();
        allow_next_grid();
        if (threadIdx.x == 0) *params.counter = 0;
    }
};

}  // namespace deep_gemm
