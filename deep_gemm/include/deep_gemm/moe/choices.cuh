// The experts that a router chose for each token. A (token, slot) pair is numbered `token * top_k + slot`.
#pragma once

#include <deep_gemm/tensors.cuh>

namespace deep_gemm::moe {

constexpr int kSkipped = -1;  // The expert, and the row, of a pair that is not for this GPU.

struct Choices {
    const uint8_t* ids;     // int32 or int64. They may hold anything.
    const int* expert_map;  // Null, or each id's local expert. It may hold anything too.
    int64_t first_expert;
    Scales weights;  // [tokens, top_k]
    int id_bytes, map_size, experts, tokens, top_k;

    DG_DEVICE int pairs() const { return tokens * top_k; }

    // The experts of `pair` and of the pairs that follow at each `step`. All their loads are in flight together.
    template <int kCount>
    DG_DEVICE void local_experts(int pair, int step, int (&result)[kCount]) const {
        id_bytes == 8 ? look_up<int64_t>(pair, step, result) : look_up<int>(pair, step, result);
    }

    DG_DEVICE int local_expert(int pair) const {
        int result[1];
        local_experts(pair, 0, result);
        return result[0];
    }

    DG_DEVICE float weight(int token, int slot) const { return weights.read(weights.at(0, token, slot)); }

private:
    template <class Id, int kCount>
    DG_DEVICE void look_up(int pair, int step, int (&result)[kCount]) const {
        Id values[kCount];
#pragma unroll
        for (int i = 0; i < kCount; ++i)
            values[i] = reinterpret_cast<const Id*>(ids)[min(pair + i * step, pairs() - 1)];
        if (expert_map) {
#pragma unroll
            for (int i = 0; i < kCount; ++i)
                result[i] = uint64_t(int64_t(values[i])) < uint64_t(map_size) ? expert_map[values[i]] : kSkipped;
        } else {
#pragma unroll
            for (int i = 0; i < kCount; ++i)
                result[i] = min(uint64_t(int64_t(values[i])) - uint64_t(first_expert), uint64_t(experts));
        }
#pragma unroll
        for (int i = 0; i < kCount; ++i)
            if (uint32_t(result[i]) >= uint32_t(experts) || pair + i * step >= pairs()) result[i] = kSkipped;
    }
};

}  // namespace deep_gemm::moe
