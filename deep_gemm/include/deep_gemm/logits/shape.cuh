// The logits kernel's parameters, how its warpgroups divide the work, and its shared memory.
#pragma once

#include <deep_gemm/logits/output.cuh>
#include <deep_gemm/logits/sources.cuh>

namespace deep_gemm::logits {

template <class Keys>
struct Problem {
    TensorMap queries, weights, keys, scales;
    Keys source;
    Output output;
    int blocks, block_rows;
    int cleaners;  // Warps of each CTA that fill what lies outside the ranges with minus infinity.

    DG_DEVICE int live_rows(int block) const { return min(block_rows, output.rows - block * block_rows); }
    DG_DEVICE Range range(int block, int row) const { return source.range(block, row, block_rows); }
};

// An MMA has a tile of keys on its M side, and every head of a warpgroup's rows on its N side. The warpgroups of a
// team hold different rows of a block and multiply the same tiles. Teams take tiles in turn.
template <class Config>
struct Shape {
    static constexpr int kColumns = Config::kRows * Config::kHeads;
    static constexpr int kBlockRows = Config::kRows * Config::kTeamSize;
    static constexpr int kMathWarps = 4 * Config::kTeamSize * Config::kTeams, kWarps = kMathWarps + 4;
    static constexpr int kQueryStages = 2;

    // A stage then always goes to the same team, which therefore sees every phase of its barriers.
    // A team holds one stage while it waits for its next.
    static_assert(Config::kStages % Config::kTeams == 0 && Config::kStages >= 2 * Config::kTeams);
};

// The tiles from `first` up to `end`.
struct Span {
    int first, end;
};

template <class Config>
struct alignas(1024) Shared {
    using S = Shape<Config>;

    // This CTA's part of a block. One with no tiles means that there are no more.
    struct Job {
        Span tiles;
        int first_row;
        Range ranges[S::kBlockRows];
    };

    uint8_t keys[Config::kStages][kTileKeys][Config::kHeadDim];
    uint8_t queries[S::kQueryStages][Config::kTeamSize][S::kColumns][Config::kHeadDim];
    float scales[Config::kStages][kTileKeys];
    float weights[S::kQueryStages][Config::kTeamSize][S::kColumns];
    StageBarriers key_barriers[Config::kStages], query_barriers[S::kQueryStages];
    Job jobs[S::kQueryStages];
    int warp_costs[S::kWarps];
};

}  // namespace deep_gemm::logits
