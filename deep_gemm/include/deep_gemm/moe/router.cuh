// A stable counting sort of the (token, slot) pairs by expert. A pair's place in that order is its row in the GEMMs.
//
// Every CTA counts all pairs for itself, and then places only its own. The ids are small beside the tokens, and this
// way CTAs need neither another launch nor a word from each other.
#pragma once

#include <deep_gemm/moe/choices.cuh>

namespace deep_gemm::moe {

// Lives in shared memory. All threads of the CTA call every method, and thread i looks after expert i.
struct Router {
    static constexpr int kThreads = 1024;

    int cursors[kThreads];  // Counts the pairs before the CTA's first, and then holds the expert's next free row.
    int others[kThreads];   // Counts the remaining pairs.
    int warp_totals[kThreads / 32];

    DG_DEVICE void clear() {
        cursors[threadIdx.x] = others[threadIdx.x] = 0;
        __syncthreads();  // Orders the zeros before the counting.
    }

    // Prepares to place the pairs from `first_pair` on, and returns the row at which this thread's expert ends.
    DG_DEVICE int seek(const Choices& choices, int first_pair) {
        count(choices, first_pair);
        __syncthreads();  // Orders the counting before the sums.
        const int rest = others[threadIdx.x], end_in_warp = warp_running_sum(cursors[threadIdx.x] + rest);
        const int lane = lane_index(), warp = warp_index();
        if (lane == 31) warp_totals[warp] = end_in_warp;
        __syncthreads();  // Orders the warps' totals before their sum.
        const int end = end_in_warp + __reduce_add_sync(kAllLanes, lane < warp ? warp_totals[lane] : 0);
        cursors[threadIdx.x] = end - rest;
        return end;
    }

    // Places the next `pairs` pairs, one for each of the first threads, and returns the row of this thread's.
    DG_DEVICE int place(int expert, int pairs) {
        const int warp = warp_index();
        const uint32_t peers = __match_any_sync(kAllLanes, expert);
        const int rank = __popc(peers & ((1u << lane_index()) - 1));
        int row = kSkipped;
        for (int turn = 0; turn * 32 < pairs; ++turn) {
            __syncthreads();  // Orders the cursors' last change before this warp's turn.
            if (turn != warp) continue;
            if (expert != kSkipped) row = cursors[expert] + rank;
            __syncwarp();  // Orders the peers' reads of their cursor before its change.
            if (expert != kSkipped && rank == 0) cursors[expert] = row + __popc(peers);
        }
        return row;
    }

private:
    // The atomics only count, so their order does not matter.
    DG_DEVICE void count(const Choices& choices, int first_pair) {
        constexpr int kInFlight = 8;
        const int pairs = choices.pairs();
#pragma unroll 1
        for (int pair = threadIdx.x; pair < pairs; pair += kInFlight * kThreads) {
            int experts[kInFlight];
            choices.local_experts(pair, kThreads, experts);
#pragma unroll
            for (int i = 0; i < kInFlight; ++i)
                if (experts[i] != kSkipped)
                    atomicAdd((pair + i * kThreads < first_pair ? cursors : others) + experts[i], 1);
        }
    }
};

}  // namespace deep_gemm::moe
