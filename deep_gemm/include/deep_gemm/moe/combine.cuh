// Adds up each token's rows of the experts' output, times their weights: in FP32, and in the order of its slots.
#pragma once

#include <deep_gemm/moe/choices.cuh>
#include <deep_gemm/quantize/elements.cuh>

namespace deep_gemm::moe {

// The grid is tokens by runs of columns. A thread owns kVectors vectors of eight BF16 values, and has those of kPairs
// pairs in flight: many pairs where latency counts, and many vectors where most pairs are skipped.
template <class Config>
struct Combine {
    static constexpr int kVectors = Config::kVectors, kPairs = 8 / kVectors;

    struct Params {
        const uint4* outputs;  // [pairs, vectors]
        const int* rows;       // [tokens, top_k]
        Scales weights;        // The same shape.
        Matrix y;              // BF16 or FP16, with rows at multiples of 16 bytes.
        int vectors, top_k;
    };

    static constexpr int kThreads = 128;
    static constexpr int kMinBlocks = kVectors == 1 ? 8 : 5;
    static constexpr int kSharedBytes = 0;

    static DG_DEVICE void run(const Params& params) {
        const int token = blockIdx.x, first = blockIdx.y * kVectors * kThreads + threadIdx.x;
        wait_for_previous_grid();
        allow_next_grid();
        float sums[kVectors][8] = {};
#pragma unroll 1
        for (int slot = lane_index(); slot - lane_index() < params.top_k; slot += 32) {
            const bool exists = slot < params.top_k;
            const int row = exists ? params.rows[token * params.top_k + slot] : kSkipped;
            const float weight = exists ? params.weights.read(params.weights.at(0, token, slot)) : 0;
#pragma unroll 1
            for (uint32_t live = __ballot_sync(kAllLanes, row != kSkipped); live;)
                add_pairs(params, row, weight, live, first, sums);
        }
#pragma unroll
        for (int v = 0; v < kVectors; ++v) {
            const auto pack = [&](int i) { return pack_pair(params.y.dtype, sums[v][i], sums[v][i + 1]); };
            uint4* to = reinterpret_cast<uint4*>(params.y.row_start(0, token)) + first + v * kThreads;
            if (first + v * kThreads < params.vectors) *to = {pack(0), pack(2), pack(4), pack(6)};
        }
    }

private:
    // Adds the pairs of the first kPairs lanes in `live`, and clears those. A skipped pair adds nothing at all.
    static DG_DEVICE void add_pairs(const Params& params, int row, float weight, uint32_t& live, int first,
                                    float (&sums)[kVectors][8]) {
        uint4 values[kPairs][kVectors] = {};
        uint32_t loading = live;
#pragma unroll
        for (int i = 0; i < kPairs; ++i, loading &= loading - 1) {
            const uint4* from =
                params.outputs + int64_t(__shfl_sync(kAllLanes, row, __ffs(loading) - 1)) * params.vectors;
#pragma unroll
            for (int v = 0; v < kVectors; ++v)
                if (loading && first + v * kThreads < params.vectors) values[i][v] = from[first + v * kThreads];
        }
#pragma unroll
        for (int i = 0; i < kPairs && live; ++i, live &= live - 1) {
            const float factor = __shfl_sync(kAllLanes, weight, __ffs(live) - 1);
#pragma unroll
            for (int v = 0; v < kVectors; ++v) {
                const uint32_t words[] = {values[i][v].x, values[i][v].y, values[i][v].z, values[i][v].w};
#pragma unroll
                for (int j = 0; j < 8; ++j)  // Not fused, so that plain PyTorch gives the same bits.
                    sums[v][j] += __fmul_rn(factor, quantize::Bf16Words::element(words[j / 2], j % 2));
            }
        }
    }
};

}  // namespace deep_gemm::moe
