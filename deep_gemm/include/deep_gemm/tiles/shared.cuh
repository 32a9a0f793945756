// A GEMM's shared memory: what each plug-in asks for, and the barriers between the roles.
#pragma once

#include <deep_gemm/tiles/tile.cuh>

namespace deep_gemm {

// The launch decides how many stages follow this.
template <class Config>
struct alignas(1024) SharedStorage {
    static constexpr bool kHasQueue = !Config::Shape::kSwapAB || Config::Scheduler::kReadsLayout;

    using Shape = typename Config::Shape;
    using Stage = typename Config::Loader::Stage;

    typename Config::Epilogue::Shared epilogue;
    typename Config::ScaleLoader::Shared scales;
    typename Config::Scheduler::Shared scheduler;
    typename Config::Expander::Shared expander;
    // The second team's totals, on their way to the first. Tiles alternate, so that one barrier serves each.
    cute::conditional_t<(Shape::kTeams > 1), float4[2][Shape::kFragments][32 * Shape::kMathWarps], Nothing> handover;
    StageBarriers barriers[Config::kMaxStages];
    cute::conditional_t<kHasQueue, TileQueue, Nothing> queue;

    DG_DEVICE Stage* stages() { return reinterpret_cast<Stage*>(this + 1); }
};

// The same for every GEMM kernel.
template <class Config>
struct GemmParams {
    typename Config::Loader::Params loader;
    typename Config::Epilogue::Params epilogue;
    Geometry geometry;
    typename Config::Scheduler::Params scheduler;
    typename Config::ScaleLoader::Params scales;
};

// An expander turns a stage's stored weights into what the standard kernel's wgmmas read. Each math warp makes one.
// Most formats need none.
template <class Config>
struct NoExpander {
    static constexpr int kSlices = 0, kCodesOffset = 0;  // Of a stage's rows of `b`, and where in each TMA puts them.

    using Shared = Nothing;

    DG_DEVICE static void init(Shared&) {}

    DG_DEVICE NoExpander(const GemmParams<Config>&, SharedStorage<Config>& shared, int warp) : shared(shared) {}

    // What says that a stage can be multiplied.
    DG_DEVICE Barrier& ready(uint32_t stage) const { return shared.barriers[stage].full; }

    // Does one of the equal parts of its work on the stage that the warp will take next, if there is one.
    DG_DEVICE void prepare(const RingCursor& next, int part, int parts) {}

    // Before a tile's first block, and after its last.
    DG_DEVICE void begin(const Tile&) const {}
    template <class Totals>
    DG_DEVICE void finish(Totals&) const {}

    SharedStorage<Config>& shared;
};

}  // namespace deep_gemm
