// The smallest kernel that has a nested parameter block and uses CUTLASS.
#pragma once

#include <deep_gemm/common.cuh>

namespace deep_gemm {

template <class Config>
struct Fill {
    struct Output {
        int step;
        int* values;
    };
    enum class Order { kForward, kBackToFront };
    struct Nothing {};
    struct Params {
        int count;
        Output out;
        Nothing nothing;
        Order order;
        float scale;
        uint64_t total;
    };

    static constexpr int kThreads = 32;
    static constexpr int kMinBlocks = 1;
    static constexpr int kSharedBytes = 0;

    static DG_DEVICE void run(const Params& params) {
        if (lane_index() < params.count) params.out.values[lane_index() * params.out.step] = Config::kValue;
    }
};

}  // namespace deep_gemm
