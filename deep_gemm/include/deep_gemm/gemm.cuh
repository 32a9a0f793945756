// The standard GEMM: persistent and warp-specialised, with rows of `a` on the wgmma's M side.
// This file only wires up the roles. `Config` names the plug-ins that fill them, and the generated source includes
// those.
#pragma once

#include <cutlass/arch/reg_reconfig.h>

#include <deep_gemm/mainloops/consumer.cuh>
#include <deep_gemm/tiles/standard.cuh>

namespace deep_gemm {

template <class Config>
struct Gemm {
    using Shape = typename Config::Shape;
    using Scheduler = typename Config::Scheduler;
    using Loader = typename Config::Loader;
    using ScaleLoader = typename Config::ScaleLoader;
    using Epilogue = typename Config::Epilogue;
    using Expander = typename Config::Expander;
    using Params = GemmParams<Config>;
    using Shared = SharedStorage<Config>;

    // The math warpgroups come first, then a producer warpgroup whose four warps each have a role of their own.
    // A scale loader of two warps also takes the padding filler's, so its layout may have no padding. An expander's
    // warps come last.
    enum Role { kPaddingFiller, kTileScheduler, kScaleLoader, kOperandLoader, kFirstExpander };

    static constexpr int kThreads = 128 * (Shape::kWarpgroups + 1) + 32 * Expander::kWarps,
                         kSharedBytes = sizeof(Shared);
    static constexpr int kMinBlocks = kThreads == 256 ? 2 : 1;
    static constexpr int kProducerRegisters = Config::kProducerRegisters, kMathRegisters = Config::kMathRegisters;
    static_assert(ScaleLoader::kWarps <= 2);

    DG_DEVICE static void run(const Params& params) {
        Shared& shared = dynamic_shared<Shared>();
        const ClusterShape& cluster = params.geometry.cluster;
        const int warp = warp_index(), role = warp - Shape::kMathWarps;
        Tile first{};  // If it can be known now. Through the queue it would reach the loaders 1000 clocks later.
        if (role >= 0) {
            if constexpr (!Scheduler::kReadsLayout) first = Scheduler::tile(params, 0);
        } else if (warp < 4) {
            init_barriers(cluster, shared, warp);
            if (warp == 1 && cute::elect_one_sync()) params.loader.prefetch_descriptors();
        }
        const bool in_cluster = cluster.size() > 1;
        publish_barriers(in_cluster);
        if (in_cluster && (role < 0 || cluster.multicast_size() > 1)) cute::cluster_wait();

        if (role < 0) {
            cutlass::arch::warpgroup_reg_alloc<kMathRegisters>();
            if constexpr (!Scheduler::kReadsLayout) Loader::prefetch_weights(params, shared.queue.wait(0));
            Consumer<Config>(params, shared, warp).run();
        } else {
            cutlass::arch::warpgroup_reg_dealloc<kProducerRegisters>();
            produce(params, shared, role, first);
            __syncwarp();
            if (cluster.k > 1) cute::cluster_wait();  // Late, since these warps touch no peer.
        }
    }

private:
    DG_DEVICE static void init_barriers(const ClusterShape& cluster, Shared& shared, int warp) {
        init_ring(shared.queue.barriers, warp, 1, Shape::kMathWarps + 1 + ScaleLoader::kWarps + Expander::kWarps);
        init_ring(shared.barriers, warp, 1 + ScaleLoader::kArrivals, Shape::kMathWarps * cluster.multicast_size());
        if (threadIdx.x == 96) Epilogue::init(shared.epilogue, cluster), Scheduler::init(shared.scheduler);
        if (threadIdx.x == 64) Expander::init(shared.expander);
    }

    // Nested, since a chain of four would become a jump table, which must first come from memory.
    DG_DEVICE static void produce(const Params& params, Shared& shared, int role, const Tile& first) {
        if (role < kScaleLoader && (role == kTileScheduler || ScaleLoader::kWarps < 2)) {
            role == kPaddingFiller ? fill_padding(params, shared, first) : schedule(params, shared, first);
        } else if (role <= kScaleLoader) {
            if constexpr (ScaleLoader::kWarps > 0) ScaleLoader::run(params, shared, first, role == kPaddingFiller);
        } else if (role == kOperandLoader || !Expander::kWarps) {
            load(params, shared, first);
        } else if constexpr (Expander::kWarps > 0) {
            Expander::run(params, shared, role - kFirstExpander);
        }
    }

    DG_DEVICE static void fill_padding(const Params& params, Shared& shared, const Tile& first) {
        ScaleLoader::help_start(params, shared, first);
        if (cute::elect_one_sync()) {
            if (params.loader.tail_box_rows) params.loader.tail.prefetch_descriptor();
            Epilogue::prefetch_descriptors(params.epilogue);
        }
        wait_for_previous_grid();
        Scheduler::for_each_padding_row(params.scheduler, [&](int row) { Epilogue::zero_row(params.epilogue, row); });
    }

    DG_DEVICE static void schedule(const Params& params, Shared& shared, Tile tile) {
        TileQueue& queue = shared.queue;
        uint32_t index = 0;
        if constexpr (Scheduler::kReadsLayout) {
            wait_for_previous_grid();
            Scheduler::for_each_tile(params, shared.scheduler, [&](const Tile& next) { queue.push(index++, next); });
            queue.push(index, {.rows = Tile::kNoMore});
        } else {
            for (;; tile = Scheduler::tile(params, ++index)) {
                queue.push(index, tile);
                if (uniform(tile.rows) == Tile::kNoMore) break;
            }
        }
    }

    DG_DEVICE static void load(const Params& params, Shared& shared, Tile tile) {
        Loader loader(params, shared);
        if constexpr (Scheduler::kReadsLayout) tile = shared.queue.wait(0);
        for (uint32_t index = 0;; tile = shared.queue.wait(++index)) {
            tile = tile.in_uniform_registers();
            if (tile.rows == Tile::kNoMore) break;
            loader.load(tile);
            shared.queue.release(index);
        }
        loader.finish();
    }
};

}  // namespace deep_gemm
