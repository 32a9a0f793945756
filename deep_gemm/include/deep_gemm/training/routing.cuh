// The routing that a training step makes once, and keeps for its backward pass.
#pragma once

#include <deep_gemm/moe/router.cuh>
#include <deep_gemm/schedulers/extents.cuh>
#include <deep_gemm/training/blocks.cuh>

namespace deep_gemm::training {

// Gives each (token, slot) pair its row, in the order of the experts.
template <class Config>
struct Sort {
    struct Params {
        moe::Choices choices;
        int* rows;       // [tokens, top_k]: each pair's.
        int* sources;    // [pairs]: each row's token.
        float* factors;  // [pairs]: each row's routing weight.
        int* ends;       // [experts]
    };

    static constexpr int kThreads = moe::Router::kThreads;
    static constexpr int kMinBlocks = 1;
    static constexpr int kSharedBytes = sizeof(moe::Router);

    static DG_DEVICE void run(const Params& params) {
        moe::Router& router = dynamic_shared<moe::Router>();
        const moe::Choices& choices = params.choices;
        const int thread = threadIdx.x, each = ceil_div<uint32_t>(choices.pairs(), gridDim.x);
        const int begin = blockIdx.x * each, end = min(begin + each, choices.pairs());
        router.clear();

        wait_for_previous_grid();
        allow_next_grid();
        const int expert_end = router.seek(choices, begin);
        if (blockIdx.x == 0 && thread < choices.experts) params.ends[thread] = expert_end;

        for (int first = begin; first < end; first += kThreads) {
            const int pair = first + thread, token = pair / choices.top_k;
            const int expert = pair < end ? choices.local_expert(pair) : moe::kSkipped;
            const int row = router.place(expert, min(end - first, kThreads));
            if (pair < end) params.rows[pair] = row;
            if (row != moe::kSkipped) {
                params.sources[row] = token;
                params.factors[row] = choices.weight(token, pair - token * choices.top_k);
            }
        }
    }
};

// Cuts each group of rows into blocks, as the K-grouped scheduler counts them. It is one warp.
template <class Config>
struct Divide {
    struct Params {
        GroupLayout layout;
        int* ends;      // [groups]: in order and within the limit, whatever the layout holds.
        Block* blocks;  // [count]: enough for any layout. The spare ones become empty.
        int count;
    };

    static constexpr int kThreads = 32;
    static constexpr int kMinBlocks = 1;
    static constexpr int kSharedBytes = 0;

    static DG_DEVICE void run(const Params& params) {
        wait_for_previous_grid();
        allow_next_grid();
        int used = 0;
        Extent mine;
        for (ExtentWalk walk(params.layout); walk.next(mine);) {
            const int count = ceil_div(mine.size(), kTileSize), end = used + warp_running_sum(count);
            if (mine.group < params.layout.groups) params.ends[mine.group] = mine.end;
            Block* block = params.blocks + end - count;
            for (int row = mine.begin; row < mine.end; row += kTileSize)
                *block++ = {row, min(mine.end - row, kTileSize)};
            used = __shfl_sync(kAllLanes, end, 31);
        }
        for (int index = used + lane_index(); index < params.count; index += 32) params.blocks[index] = {0, 0};
    }
};

// The gradient of each pair's routing weight: the sum of its row of `dots`, or zero if it has no row.
template <class Config>
struct RoutingGradient {
    struct Params {
        const float* dots;  // [pairs, parts]
        const int* rows;    // [pairs]
        Matrix result;      // One row of all the pairs.
        int pairs, parts;
    };

    static constexpr int kThreads = 256;
    static constexpr int kMinBlocks = 1;
    static constexpr int kSharedBytes = 0;

    static DG_DEVICE void run(const Params& params) {
        const int pair = blockIdx.x * kThreads + threadIdx.x;
        wait_for_previous_grid();
        allow_next_grid();
        if (pair >= params.pairs) return;
        const int row = params.rows[pair];
        float sum = 0;
#pragma unroll 4
        for (int part = 0; part < params.parts && row != moe::kSkipped; ++part)
            sum += params.dots[int64_t(row) * params.parts + part];
        params.result.store(0, 0, pair, pair + 1, {sum});
    }
};

// Zeroes the rows past the last group, which no GEMM writes.
template <class Config>
struct ZeroTail {
    struct Params {
        const int* ends;
        uint4* data;  // [rows, vectors]
        int groups, rows, vectors;
    };

    static constexpr int kThreads = 1024;
    static constexpr int kMinBlocks = 1;
    static constexpr int kSharedBytes = 0;

    static DG_DEVICE void run(const Params& params) {
        wait_for_previous_grid();
        allow_next_grid();
        const int64_t begin = int64_t(max(params.ends[params.groups - 1], 0)) * params.vectors;
        const int64_t end = int64_t(params.rows) * params.vectors;
        for (int64_t i = begin + blockIdx.x * kThreads + threadIdx.x; i < end; i += gridDim.x * kThreads)
            params.data[i] = {};
    }
};

}  // namespace deep_gemm::training
