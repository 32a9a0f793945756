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

    // Apart from `local_expert`, so that many loads can be in flight.
    DG_DEVICE int64_t id(int pair) const {
        if (pair >= pairs()) return kSkipped;
        return id_bytes == 8 ? reinterpret_cast<const int64_t*>(ids)[pair] : reinterpret_cast<const int*>(ids)[pair];
    }

    DG_DEVICE int local_expert(int64_t id) const {
        uint64_t local = uint64_t(id) - uint64_t(first_expert);
        if (expert_map) local = uint64_t(id) < uint64_t(map_size) ? expert_map[id] : kSkipped;
        return local < uint64_t(experts) ? int(local) : kSkipped;
    }

    DG_DEVICE float weight(int token, int slot) const { return weights.read(weights.at(0, token, slot)); }
};

}  // namespace deep_gemm::moe
