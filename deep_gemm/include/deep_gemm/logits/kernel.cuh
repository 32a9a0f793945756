// MQA logits: L[i, j] = scale[j] * sum over heads h of weight[i, h] * max(0, q[i, h] . k[j]).
// The kernel is persistent. This file wires up the roles.
#pragma once

#include <cutlass/arch/reg_reconfig.h>

#include <deep_gemm/logits/loader.cuh>
#include <deep_gemm/logits/math.cuh>

namespace deep_gemm::logits {

template <class Config>
struct MqaLogits {
    using S = Shape<Config>;
    using Params = Problem<typename Config::Keys>;

    // The math warpgroups come first. In the last one, a warp loads and the others clean.
    static constexpr int kThreads = 32 * S::kWarps, kMinBlocks = 1;
    static constexpr int kSharedBytes = sizeof(Shared<Config>);

    // Products and weights take three registers for every four columns. Where an even split leaves too few beside
    // them, the last warpgroup gives some up.
    static constexpr int kWarpgroups = S::kWarps / 4, kEvenRegisters = 512 / kWarpgroups / 8 * 8;
    static constexpr bool kMovesRegisters = S::kColumns * 3 / 4 + 32 > kEvenRegisters;
    static constexpr int kMathRegisters = (kEvenRegisters * kWarpgroups - 32) / (kWarpgroups - 1) / 8 * 8;
    static constexpr int kHelperRegisters = kEvenRegisters * kWarpgroups - kMathRegisters * (kWarpgroups - 1);

    DG_DEVICE static void run(const Params& params) {
        auto& shared = dynamic_shared<Shared<Config>>();
        const int warp = warp_index(), helper = warp - S::kMathWarps;
        if (cute::elect_one_sync()) prepare(params, shared, warp);
        wait_for_previous_grid();
        allow_next_grid();
        shared.warp_costs[warp] = Schedule<Config>::measure(params, warp);
        __syncthreads();  // Publishes the barriers and the costs.

        if (helper < 0) {
            if constexpr (kMovesRegisters) cutlass::arch::warpgroup_reg_alloc<kMathRegisters>();
            Math<Config>(params.output, shared, warp).run();
        } else {
            if constexpr (kMovesRegisters) cutlass::arch::warpgroup_reg_dealloc<kHelperRegisters>();
            if (helper == 0)
                Loader<Config>(params, shared).run();
            else if (helper <= params.cleaners)
                clean(params, (helper - 1) * gridDim.x + blockIdx.x, params.cleaners * gridDim.x);
        }
    }

private:
    // A warp initialises barriers one at a time, even from different lanes, so all the warps share the task.
    DG_DEVICE static void prepare(const Params& params, Shared<Config>& shared, int warp) {
        if (warp == S::kMathWarps) {
            params.queries.prefetch_descriptor(), params.weights.prefetch_descriptor();
            params.keys.prefetch_descriptor(), params.scales.prefetch_descriptor();
        }
        if (warp < S::kQueryStages) shared.query_barriers[warp].init(1, S::kMathWarps);
#pragma unroll 1
        for (int stage = warp; stage < Config::kStages; stage += S::kWarps)
            shared.key_barriers[stage].init(params.source.boxes_per_tile(), 4 * Config::kTeamSize);
        cutlass::arch::fence_barrier_init();
    }

    // Math warps write only inside the ranges and cleaners only outside, so they need no order between them.
    DG_DEVICE static void clean(const Params& params, uint32_t cleaner, uint32_t cleaners) {
        constexpr uint32_t kPieceColumns = 4096;
        const Output& output = params.output;
        const uint32_t pieces = output.rows * ceil_div<uint32_t>(output.columns, kPieceColumns);
#pragma unroll 1
        for (uint32_t piece = cleaner; piece < pieces; piece += cleaners) {
            const int row = piece % output.rows, begin = piece / output.rows * kPieceColumns;
            const int end = min(begin + kPieceColumns, output.columns);
            const Range range = params.range(row / params.block_rows, row % params.block_rows);
            output.clean(row, begin, min(end, range.begin));
            output.clean(row, max(begin, range.end), end);
        }
    }
};

}  // namespace deep_gemm::logits
