// Adds up each token's rows of the experts' output, times their weights: in FP32, and in the order of its slots.
#pragma once

#include <deep_gemm/quantize/elements.cuh>
#include <deep_gemm/moe/router.cuh>

namespace deep_gemm::moe {

// The grid is tokens by runs of columns. A thread owns one vector of eight BF16 values.
template <class Config>
struct Combine {
    using WeightWords = typename Config::WeightWords;

    struct Params {
        const uint4* outputs;                       // [pairs, vectors]
        const int* rows;                            // [tokens, top_k]
        const typename WeightWords::Bits* weights;  // [tokens, top_k]
        uint4* y;                                   // [tokens, vectors]
        int vectors, top_k;
    };

    static constexpr int kThreads = 128;
    static constexpr int kMinBlocks = 6;
    static constexpr int kSharedBytes = 0;

    static DG_DEVICE void run(const Params& params) {
        const int token = blockIdx.x, vector = blockIdx.y * kThreads + threadIdx.x;
        wait_for_previous_grid();
        allow_next_grid();
        if (vector >= params.vectors) return;

        float sums[8] = {};
#pragma unroll 1
        for (int slot = 0; slot < params.top_k; slot += kInFlight) {
            add_pairs(params, token * params.top_k + slot, params.top_k - slot, vector, sums);
        }
        params.y[int64_t(token) * params.vectors + vector] = {pack(sums), pack(sums + 2), pack(sums + 4),
                                                              pack(sums + 6)};
    }

private:
    static constexpr int kInFlight = 8;

    // Adds up to `kInFlight` of the `pairs` from `first` on. A skipped pair adds nothing, whatever its weight.
    static DG_DEVICE void add_pairs(const Params& params, int first, int pairs, int vector, float (&sums)[8]) {
        int rows[kInFlight];
        uint32_t weights[kInFlight];
        uint4 values[kInFlight];
#pragma unroll
        for (int i = 0; i < kInFlight; ++i) {
            rows[i] = i < pairs ? params.rows[first + i] : kSkipped;
            weights[i] = i < pairs ? params.weights[first + i] : 0;
        }
#pragma unroll
        for (int i = 0; i < kInFlight; ++i) {
            values[i] = {};
            if (rows[i] != kSkipped) values[i] = params.outputs[int64_t(rows[i]) * params.vectors + vector];
        }
#pragma unroll
        for (int i = 0; i < kInFlight; ++i) {
            const float weight = WeightWords::element(rows[i] == kSkipped ? 0 : weights[i], 0);
            const uint32_t words[] = {values[i].x, values[i].y, values[i].z, values[i].w};
#pragma unroll
            for (int j = 0; j < 8; ++j) {
                // Not fused, so that plain PyTorch gives the same bits.
                sums[j] += __fmul_rn(weight, quantize::Bf16Words::element(words[j / 2], j % 2));
            }
        }
    }

    static DG_DEVICE uint32_t pack(const float* two) {
        uint32_t word;
        asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(word) : "f"(two[0]), "f"(two[1]));
        return word;
    }
};

}  // namespace deep_gemm::moe
