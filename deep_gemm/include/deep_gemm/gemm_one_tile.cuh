// The GEMM for little work: a CTA has one tile, standard or swap-AB, which its place in the grid names.
// With no queue and one producer warp it starts soonest, and it leaves room for the next launch beside it.
#pragma once

#include <deep_gemm/tiles/shared.cuh>

namespace deep_gemm {

template <class Config>
struct OneTileGemm {
    using Shape = typename Config::Shape;
    using Scheduler = typename Config::Scheduler;
    using Loader = typename Config::Loader;
    using ScaleLoader = typename Config::ScaleLoader;
    using Epilogue = typename Config::Epilogue;
    using Params = GemmParams<Config>;
    using Shared = SharedStorage<Config>;

    // The loader's warp follows the math warps.
    static constexpr int kMathWarps = Shape::kMathWarps, kThreads = 32 * (kMathWarps + 1);
    static constexpr int kMinBlocks = Config::kMinBlocks, kSharedBytes = sizeof(Shared);
    static_assert(!Scheduler::kReadsLayout && ScaleLoader::kWarps == 0 && Shape::kTeams == 1 && Shape::kSteps == 1);

    // Up to the barrier all warps run the same code, so that a cold SM fetches it once.
    DG_DEVICE static void run(const Params& params) {
        Shared& shared = dynamic_shared<Shared>();
        const int warp = warp_index(), role = warp - kMathWarps;
        const bool in_cluster = Epilogue::kSplitK && params.geometry.cluster.k > 1;
        if (role == 0 && cute::elect_one_sync()) {
            params.loader.prefetch_descriptors();
            if (!Shape::kSwapAB && params.loader.tail_box_rows) params.loader.tail.prefetch_descriptor();
        }
        const Tile tile = Scheduler::tile(params, 0);
        if (tile.rows == Tile::kNoMore) return;  // And so does the rest of the cluster.
        if (role < 0) Loader::prefetch_weights(params, tile);
        if (warp < 4) {
            init_ring(shared.barriers, warp, 1, kMathWarps);
            if (threadIdx.x == 96) Epilogue::init(shared.epilogue, params.geometry.cluster);
        }
        publish_barriers(in_cluster);

        if (role < 0) {
            ScaleLoader::fetch(params, shared, tile);
            if (in_cluster) cute::cluster_wait();
            consume(params, shared, tile, warp);
        } else {
            produce(params, shared, tile);
            __syncwarp();
            if (in_cluster) cute::cluster_wait();  // Late, since this warp touches no peer.
        }
    }

private:
    DG_DEVICE static void consume(const Params& params, Shared& shared, const Tile& tile, int warp) {
        typename Config::MainLoop loop(params, shared, warp);
        Epilogue epilogue(params.epilogue, params.geometry, shared.epilogue, warp);
        typename Shape::Values totals[1] = {};
        ScaleLoader::await(params, shared, tile);
        loop.run(tile, totals);
        wait_for_previous_grid();
        epilogue.store(tile, 0, totals);
        epilogue.finish();
    }

    DG_DEVICE static void produce(const Params& params, Shared& shared, const Tile& tile) {
        Loader loader(params, shared);
        loader.load(tile);
        if (cute::elect_one_sync()) Epilogue::prefetch_descriptors(params.epilogue);
        loader.finish();
    }
};

}  // namespace deep_gemm
