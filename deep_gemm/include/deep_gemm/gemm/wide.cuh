// The kernel for many rows: persistent, with rows of `a` on the MMA's M side. This file only wires up the roles.
#pragma once

#include <cutlass/arch/reg_reconfig.h>

#include <deep_gemm/epilogues/split.cuh>
#include <deep_gemm/epilogues/staged.cuh>
#include <deep_gemm/epilogues/swiglu.cuh>
#include <deep_gemm/gemm/operand_loader.cuh>
#include <deep_gemm/gemm/scale_loader.cuh>
#include <deep_gemm/gemm/wide_math.cuh>
#include <deep_gemm/schedulers/dense.cuh>
#include <deep_gemm/schedulers/k_grouped.cuh>
#include <deep_gemm/schedulers/m_grouped.cuh>

namespace deep_gemm {

template <class Config>
struct WideGemm {
    using Shape = WideShape<Config>;
    using Shared = WideShared<Config>;
    using Scheduler = typename Config::Scheduler;

    struct Params {
        Operands operands;
        Output output;
        TensorMap tail;  // `a` in shorter boxes, for the last rows: TMA is slow to fill in those beyond a tensor.
        typename Scheduler::Params scheduler;
        Teamwork team;
        int box_rows, box_columns;  // Rows in one load of `a` and of `b`.
        int tail_box_rows;          // Zero if there is no `tail`.
        int band_tiles;             // See `in_bands`.
    };

    // The math warpgroups come first, then one whose four warps each have a job of their own.
    enum Helper { kPaddingFiller, kTileScheduler, kScaleLoader, kOperandLoader };

    static constexpr int kThreads = 128 * (Shape::kWarpgroups + 1), kSharedBytes = sizeof(Shared);
    static constexpr int kMinBlocks = Shape::kWarpgroups == 1 ? 2 : 1;
    static constexpr int kHelperRegisters = Shape::kWarpgroups == 3 ? 32 : 40;
    static constexpr int kMathRegisters = (512 / kMinBlocks - kHelperRegisters) / Shape::kWarpgroups / 8 * 8;

    DG_DEVICE static void run(const Params& params) {
        Shared& shared = dynamic_shared<Shared>();
        const int warp = warp_index(), helper = warp - Shape::kMathWarps;
        Tile first{};  // If it can be known now. Through the queue it would reach the loaders 1000 clocks later.
        if (helper > kPaddingFiller) {
            if constexpr (!Scheduler::kReadsLayout) first = Scheduler::template tile<Shape>(params, 0);
        } else if (warp < 4) {
            init_barriers(params, shared, warp);
        } else if (helper == kPaddingFiller && cute::elect_one_sync()) {
            params.operands.b.prefetch_descriptor();
            params.operands.a.prefetch_descriptor();
        }
        const bool in_cluster = params.team.size() > 1;
        publish_barriers(in_cluster);
        if (in_cluster && (helper < 0 || params.team.sharers() > 1)) cute::cluster_wait();

        if (helper < 0) {
            cutlass::arch::warpgroup_reg_alloc<kMathRegisters>();
            if constexpr (!Scheduler::kReadsLayout) take_head_start(params, shared.queue.wait(0));
            WideMath<Config>(params.operands, params.team, params.output, shared, warp).run();
        } else {
            cutlass::arch::warpgroup_reg_dealloc<kHelperRegisters>();
            help(params, shared, helper, first);
            __syncwarp();
            if (params.team.along_k > 1) cute::cluster_wait();  // Late, since these warps touch no peer.
        }
    }

private:
    // Nested, since a chain of four would become a jump table, which must first come from memory.
    DG_DEVICE static void help(const Params& params, Shared& shared, int helper, const Tile& first) {
        if (helper < kScaleLoader) {
            helper == kPaddingFiller ? prepare_output(params) : schedule(params, shared.queue, first);
        } else if (helper == kScaleLoader) {
            if constexpr (Shape::kScaled) load_scales(params.operands, shared, first);
        } else {
            OperandLoader<Config, Params>(params, shared).run(first);
        }
    }

    DG_DEVICE static void prepare_output(const Params& params) {
        if (cute::elect_one_sync()) {
            if (params.tail_box_rows) params.tail.prefetch_descriptor();
            if (params.output.has_map) params.output.map.prefetch_descriptor();
        }
        wait_for_previous_grid();
        Scheduler::fill_padding(params);
    }

    // The tile comes by value: reading it in the loop costs the warp its uniform registers from there on.
    DG_DEVICE static void take_head_start(const Params& params, Tile tile) {
#pragma unroll 1
        for (int offset = threadIdx.x / 2; offset < Shape::kColumns; offset += Shape::kMathWarps * 16) {
            const int row = b_row<Config>(tile.column, offset, params.operands.n);
            if (row < params.operands.n)
                params.operands.head_start.prefetch(tile.b_batch, row, tile.k_begin * Config::kRowBytes);
        }
    }

    DG_DEVICE static void init_barriers(const Params& params, Shared& shared, int warp) {
        constexpr int kLoaders = Shape::kScaled ? 2 : 1;
        init_ring(shared.queue.barriers, warp, 1, Shape::kMathWarps + kLoaders);
        init_ring(shared.barriers, warp, kLoaders, Shape::kMathWarps * params.team.sharers());
        if (threadIdx.x == 96) shared.epilogue.init(params.team.along_k);
    }

    DG_DEVICE static void schedule(const Params& params, TileQueue& queue, Tile tile) {
        uint32_t index = 0;
        if constexpr (Scheduler::kReadsLayout) {
            wait_for_previous_grid();
            Scheduler::template for_each_tile<Shape>(params, [&](const Tile& next) { queue.push(index++, next); });
            queue.push(index, {.rows = Tile::kNoMore});
        } else {
            for (;; tile = Scheduler::template tile<Shape>(params, ++index)) {
                queue.push(index, tile);
                if (uniform(tile.rows) == Tile::kNoMore) break;
            }
        }
    }
};

}  // namespace deep_gemm
