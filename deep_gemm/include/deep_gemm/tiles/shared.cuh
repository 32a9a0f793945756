// A GEMM's shared memory: what each plug-in asks for, and the barriers between the roles.
#pragma once

#include <deep_gemm/tiles/tile.cuh>

namespace deep_gemm {

// An expander is a warpgroup of the standard kernel that turns a stage's stored weights into what the wgmma reads.
// Most formats need none.
struct NoExpander {
    static constexpr int kWarps = 0;

    using Shared = Nothing;

    DG_DEVICE static void init(Shared&) {}

    template <class Storage>
    DG_DEVICE static Barrier& ready(Storage& shared, uint32_t stage) {
        return shared.barriers[stage].full;
    }

    template <class Totals>
    DG_DEVICE static void finish(const Shared&, uint32_t index, Totals&) {}
};

// The launch decides how many stages follow this.
template <class Config>
struct alignas(1024) SharedStorage {
    using Shape = typename Config::Shape;
    using Stage = typename Config::Loader::Stage;

    typename Config::Epilogue::Shared epilogue;
    typename Config::ScaleLoader::Shared scales;
    typename Config::Scheduler::Shared scheduler;
    typename Config::Expander::Shared expander;
    // The second team's totals, on their way to the first. Tiles alternate, so that one barrier serves each.
    cute::conditional_t<(Shape::kTeams > 1), float4[2][Shape::kFragments][32 * Shape::kMathWarps], Nothing> handover;
    float4 sink;  // For `load_to_l1`. Nobody reads it.
    StageBarriers barriers[Config::kMaxStages];
    cute::conditional_t<Config::kOneTile, Nothing, TileQueue> queue;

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

}  // namespace deep_gemm
