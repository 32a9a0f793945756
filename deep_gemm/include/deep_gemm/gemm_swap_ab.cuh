// The persistent swap-AB GEMM, for groups of few rows, whose time goes into reading the weights: those take the
// wgmma's M side.
#pragma once

#include <cutlass/arch/reg_reconfig.h>

#include <deep_gemm/tiles/shared.cuh>

namespace deep_gemm {

template <class Config>
struct SwapAbGemm {
    using Shape = typename Config::Shape;
    using Scheduler = typename Config::Scheduler;
    using Loader = typename Config::Loader;
    using ScaleLoader = typename Config::ScaleLoader;
    using Epilogue = typename Config::Epilogue;
    using Params = GemmParams<Config>;
    using Shared = SharedStorage<Config>;

    // The producer warps follow the math warps.
    enum Role { kOperandLoader, kTileScheduler, kFirstScaleLoader };

    static constexpr int kMathWarps = Shape::kTeams * Shape::kMathWarps;
    static constexpr int kThreads = 32 * (kMathWarps + 2 + ScaleLoader::kWarps);
    static constexpr int kMinBlocks = Config::kMinBlocks, kSharedBytes = sizeof(Shared);
    // Unless these are 0, the producers give registers to the math warps.
    static constexpr int kProducerRegisters = Config::kProducerRegisters, kMathRegisters = Config::kMathRegisters;
    static_assert(Scheduler::kReadsLayout);

    DG_DEVICE static void run(const Params& params) {
        Shared& shared = dynamic_shared<Shared>();
        const int warp = warp_index(), role = warp - kMathWarps;
        const bool in_cluster = Epilogue::kSplitK && params.geometry.cluster.k > 1;
        if (role == kOperandLoader && cute::elect_one_sync()) params.loader.prefetch_descriptors();
        if (warp < 4) init_barriers(params.geometry.cluster, shared, warp);
        publish_barriers(in_cluster);

        if (role < 0) {
            if constexpr (kMathRegisters > 0) cutlass::arch::warpgroup_reg_alloc<kMathRegisters>();
            if (in_cluster) cute::cluster_wait();
            const int team = Shape::kTeams > 1 && warp >= Shape::kMathWarps;
            consume(params, shared, team, warp - team * Shape::kMathWarps);
        } else {
            if constexpr (kMathRegisters > 0) cutlass::arch::warpgroup_reg_dealloc<kProducerRegisters>();
            produce(params, shared, role);
            __syncwarp();
            if (in_cluster) cute::cluster_wait();  // Late, since these warps touch no peer.
        }
    }

private:
    DG_DEVICE static void init_barriers(const ClusterShape& cluster, Shared& shared, int warp) {
        init_ring(shared.queue.barriers, warp, 1, kMathWarps + 1 + ScaleLoader::kWarps);
        init_ring(shared.barriers, warp, 1 + ScaleLoader::kArrivals, Shape::kMathWarps);
        if (threadIdx.x == 96) Epilogue::init(shared.epilogue, cluster), Scheduler::init(shared.scheduler);
    }

    // Calls `visit` with a tile in registers, and with the same in the queue.
    template <class Visit>
    DG_DEVICE static void for_each_tile(Shared& shared, Visit visit) {
        // With the wait at the top of the loop, ptxas would fear divergence, and use no uniform registers.
        Tile tile = shared.queue.wait(0);
        for (uint32_t index = 0;; tile = shared.queue.wait(++index)) {
            tile = tile.in_uniform_registers();
            if (tile.rows == Tile::kNoMore) break;
            visit(tile, shared.queue[index]);
            shared.queue.release(index);
        }
    }

    DG_DEVICE static void consume(const Params& params, Shared& shared, int team, int warp) {
        typename Config::MainLoop loop(params, shared, warp, team);
        Epilogue epilogue(params.epilogue, params.geometry, shared.epilogue, warp);
        typename Shape::Values totals[Shape::kSteps] = {};
        int parity = 0;
        const auto store = [&](const Tile& tile) {
            if constexpr (Shape::kTeams > 1) hand_over(shared.handover[parity ^= 1], team, totals);
            wait_for_previous_grid();
#pragma unroll
            for (int step = 0; step < Shape::kSteps && team == 0; ++step) epilogue.store(tile, step, totals);
        };
        for_each_tile(shared, [&](const Tile& tile, const Tile& queued) {
            loop.run(tile, totals);
            // Read again, which spares the main loop its registers.
            if constexpr (!Scheduler::kSumsTiles) store(queued.in_uniform_registers());
        });
        if constexpr (Scheduler::kSumsTiles) store(Scheduler::output_tile(params));
        if (team == 0) epilogue.finish();
    }

    // Adds the second team's totals to the first's.
    template <class Buffer>
    DG_DEVICE static void hand_over(Buffer& buffer, int team, typename Shape::Values (&totals)[1]) {
        const int thread = threadIdx.x % (32 * Shape::kMathWarps);
#pragma unroll
        for (int i = 0; i < Shape::kFragments && team == 1; ++i) buffer[i][thread] = totals[0].fragment(i);
        named_barrier_sync(32 * kMathWarps, 1);
#pragma unroll
        for (int i = 0; i < Shape::Values::kValues && team == 0; ++i)
            totals[0][i] += reinterpret_cast<const float*>(buffer[i / 4] + thread)[i % 4];
    }

    DG_DEVICE static void produce(const Params& params, Shared& shared, int role) {
        if (role == kOperandLoader) {
            Loader loader(params, shared);
            for_each_tile(shared, [&](const Tile& tile, const Tile&) { loader.load(tile); });
            loader.finish();
        } else if (role == kTileScheduler) {
            schedule(params, shared);
        } else {
            ScaleLoader::run(params, shared, {}, role - kFirstScaleLoader);
        }
    }

    DG_DEVICE static void schedule(const Params& params, Shared& shared) {
        TileQueue& queue = shared.queue;
        uint32_t index = 0;
        params.geometry.wait_for_weights();
        if (params.geometry.starts_early)
            __threadfence();  // With no wait, this is what drops an earlier call's layout from L1.
        Scheduler::for_each_tile(params, shared.scheduler, [&](const Tile& tile) { queue.push(index++, tile); });
        queue.push(index, {.rows = Tile::kNoMore});
        wait_for_previous_grid();
        Scheduler::for_each_padding_row(params.scheduler, [&](int row) { Epilogue::zero_row(params.epilogue, row); });
    }
};

}  // namespace deep_gemm
