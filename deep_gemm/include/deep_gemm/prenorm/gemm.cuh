// The hyper-connection GEMM. One warp streams blocks of K into a ring, from one tile straight on into the next. The
// others divide a tile's rows, and those with the same rows form a team that divides K: each takes one half of every
// `kTurns`-th block. Sums meet in a fixed order, first within the team and then over the cluster.
#pragma once

#include <deep_gemm/prenorm/problem.cuh>

namespace deep_gemm::prenorm {

template <class Config>
class Gemm {
    static constexpr int kRows = Config::kRows, kColumns = Config::kColumns, kTeams = Config::kTeams;
    static constexpr int kTurns = Config::kTurns, kMembers = 2 * kTurns, kMathWarps = kTeams * kMembers;
    static constexpr int kTeamRows = kRows / kTeams, kMaxStages = 32;

    using Sums = WarpSums<kTeamRows, kColumns>;
    using Total = ClusterSum<kTeams, Sums::kFragments>;
    using Inbox = typename Total::Shared;

    struct Stage {
        RowGroup a[kTeams][Sums::kRowGroups], b[2][Sums::kColumnGroups];
    };

    // The stages follow this, and after them the inbox, if there is a cluster.
    struct alignas(1024) Shared {
        float4 handover[kTeams][kMembers - 1][Sums::kFragments][32];
        StageBarriers barriers[kMaxStages];

        DG_DEVICE Stage* stages() { return reinterpret_cast<Stage*>(this + 1); }
        DG_DEVICE Inbox& inbox(int stage_count) { return *reinterpret_cast<Inbox*>(stages() + stage_count); }
    };

public:
    struct Params {
        Problem problem;
        int stages;    // A multiple of `kTurns`, so that a warp which waits for a stage has seen its previous lap.
        int stream_a;  // Nonzero if L2 may drop `a` first.
    };

    static constexpr int kThreads = 32 * (kMathWarps + 1), kMinBlocks = Config::kMinBlocks,
                         kSharedBytes = sizeof(Shared);

    DG_DEVICE static void run(const Params& params) {
        const Problem& problem = params.problem;
        Shared& shared = dynamic_shared<Shared>();
        const int warp = warp_index();
        if (warp == kMathWarps && cute::elect_one_sync()) {
            problem.b.prefetch_descriptor();
            problem.a.prefetch_descriptor();
        }
        if (threadIdx.x < kMaxStages) shared.barriers[threadIdx.x].init(1, 2 * kTeams);
        if (threadIdx.x == 32 && problem.parts.value > 1) shared.inbox(params.stages).init(problem.parts.value);
        publish_barriers(problem.parts.value > 1);

        if (warp == kMathWarps) {
            if (cute::elect_one_sync()) load(params, shared);
            __syncwarp();
            if (problem.parts.value > 1) cute::cluster_wait();
            return;
        }
        if (problem.parts.value > 1) cute::cluster_wait();
        wait_for_previous_grid();  // A tile with no blocks is stored without waiting for the loader.
        const int team = uint32_t(warp) % kTeams, member = uint32_t(warp) / kTeams;
        RingCursor ring;
        problem.for_each_tile<kRows, kColumns>([&](const Tile& tile) {
            Sums sums = multiply(params, shared, ring, tile, team, member);
            add_up_team(shared, sums, team, member);
            if (member == 0) store(params, shared, tile, sums, team);
        });
    }

private:
    DG_DEVICE static void load(const Params& params, Shared& shared) {
        const Problem& problem = params.problem;
        RingCursor ring;
        problem.for_each_tile<kRows, kColumns>([&](const Tile& tile) {
            wait_for_previous_grid();
            allow_next_grid();
#pragma unroll 1
            for (int block = tile.block_begin; block < tile.block_end; ++block, ring.advance(params.stages)) {
                Stage& stage = shared.stages()[ring.stage];
                Barrier& full = shared.barriers[ring.stage].full;
                ring.wait_until_empty(shared.barriers);
                full.arrive_expecting(sizeof(Stage));
                problem.a.load(stage.a, full, block * kBlockK, tile.row, 0,
                               params.stream_a ? kEvictFirst : kEvictNormal);
#pragma unroll
                for (int half = 0; half < 2; ++half)
                    problem.b.load(stage.b[half], full, (2 * block + half) * kSliceK, tile.column, 0, kEvictNormal);
            }
        });
    }

    DG_DEVICE static Sums multiply(const Params& params, Shared& shared, RingCursor& ring, const Tile& tile, int team,
                                   int member) {
        const uint32_t blocks = tile.block_end - tile.block_begin, turn = member / 2, half = member % 2;
        const int rows = uniform(params.problem.m - tile.row - team * kTeamRows);
        Sums sums{};
#pragma unroll 1
        for (uint32_t i = 0; i < blocks; ++i, ring.advance(params.stages)) {
            if (kTurns > 1 && i % kTurns != turn) continue;
            const Stage& stage = shared.stages()[ring.stage];
            ring.wait_until_full(shared.barriers);
            sums.add_slice(stage.a[team], half, stage.b[half], rows);
            fence_proxy_async();
            __syncwarp();
            if (lane_index() == 0) shared.barriers[ring.stage].empty.arrive();
        }
        return sums;
    }

    // Leaves the team's sums with its first member.
    DG_DEVICE static void add_up_team(Shared& shared, Sums& sums, int team, int member) {
        sync_math_warps();  // The first member has read what was handed over for the previous tile.
        if (member > 0) {
#pragma unroll
            for (int i = 0; i < Sums::kFragments; ++i)
                shared.handover[team][member - 1][i][lane_index()] = sums.fragment(i);
        }
        sync_math_warps();  // It sees what the others have just written.
        if (member > 0) return;
#pragma unroll
        for (const auto& other : shared.handover[team]) {
#pragma unroll
            for (int i = 0; i < Sums::kFragments; ++i) sums.add(i, other[i][lane_index()]);
        }
    }

    DG_DEVICE static void sync_math_warps() {
        compiler_fence();
        cutlass::arch::NamedBarrier::sync(32 * kMathWarps, 0);
        compiler_fence();
    }

    DG_DEVICE static void store(const Params& params, Shared& shared, const Tile& tile, const Sums& sums, int team) {
        const auto store_fragment = [&](int owner, int index, float4 x) {
            params.problem.template store<Sums>(tile, tile.row + owner * kTeamRows, index, x);
        };
        if (params.problem.parts.value == 1) {
#pragma unroll
            for (int i = 0; i < Sums::kFragments; ++i) store_fragment(team, i, sums.fragment(i));
            return;
        }
        Total total(shared.inbox(params.stages), team, params.problem.parts.value);
        total.template push<Sums::kFragments>([&](int i) { return sums.fragment(i); });
        total.for_each_sum(store_fragment);
    }
};

}  // namespace deep_gemm::prenorm
