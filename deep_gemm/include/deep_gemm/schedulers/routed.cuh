// The experts of a few tokens, straight from the router's ids: nothing is sorted, and every tile has all the tokens.
#pragma once

#include <deep_gemm/moe/choices.cuh>
#include <deep_gemm/schedulers/scheduler.cuh>

namespace deep_gemm {

// The experts that some token chose are numbered in order. The first GEMM writes a matrix for each of them.
// A cluster of two may split each tile's K.
// With kAlongK, the second takes those as one long K, which the cluster divides, so nothing is left to combine.
template <class Config, bool kAlongK>
struct RoutedScheduler : SchedulerDefaults {
    using Shape = typename Config::Shape;

    static constexpr bool kSumsTiles = kAlongK;
    static constexpr int kMaxSlots = 256;  // Of all tokens, with each token's padded to a multiple of 8.

    struct Params {
        moe::Choices choices;
    };

    // Other warps may read this once they have a tile.
    struct alignas(16) Shared {
        uint32_t chosen[32];  // A bit for each expert.
        float weights[kMaxSlots];
        int16_t experts[kMaxSlots];
    };

    struct Route {
        bool chosen;
        float weight;  // The sum, if the token names the expert more than once.
    };

    DG_DEVICE static Route route(const Params& params, const Shared& shared, int token, int expert) {
        const int slots = round_up(params.choices.top_k, 8),
                  end = token < params.choices.tokens ? (token + 1) * slots : 0;
        Route route{};
#pragma unroll 1
        for (int first = token * slots; first < end; first += 8) {
            const uint4 pairs = *reinterpret_cast<const uint4*>(shared.experts + first);
            const float4* const weights = reinterpret_cast<const float4*>(shared.weights + first);
            const uint32_t words[] = {pairs.x, pairs.y, pairs.z, pairs.w};
            const float4 low = weights[0], high = weights[1];
            const float of_slot[] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
#pragma unroll
            for (int i = 0; i < 8; ++i)
                if ((words[i / 2] >> i % 2 * 16 & 0xffff) == expert) route = {true, route.weight + of_slot[i]};
        }
        return route;
    }

    DG_DEVICE static Tile output_tile(const GemmParams<Config>& params) {
        return {0, int(cute::cluster_id_in_grid().x) * Shape::kColumns, params.geometry.m};
    }

    template <class Visit>
    DG_DEVICE static void for_each_tile(const GemmParams<Config>& params, Shared& shared, Visit visit) {
        const Geometry& geometry = params.geometry;
        read_choices(params.scheduler.choices, shared, params.scales.weighs_rows);
        const uint32_t word = shared.chosen[lane_index()];
        const int end_of_word = warp_running_sum(__popc(word));
        const uint32_t experts = __shfl_sync(kAllLanes, end_of_word, 31);
        const auto emit = [&](int number, int column, int k_begin, int k_blocks) {
            const int owner = __ffs(__ballot_sync(kAllLanes, number < end_of_word)) - 1;
            const uint32_t from_here = __shfl_sync(kAllLanes, word, owner) >> lane_index();
            const int remaining = __shfl_sync(kAllLanes, end_of_word, owner) - number;
            const int expert = 32 * owner + 31 - __clz(__ballot_sync(kAllLanes, __popc(from_here) >= remaining));
            const Tile tile{0, column, geometry.m, number, number, expert, k_begin, k_blocks};
            visit(tile);
            Config::ScaleLoader::prefetch(params, tile);
        };

        if constexpr (kAlongK) {
            constexpr int kBlocks = Shape::kStageBlocks;
            const uint32_t each = ceil_div<uint32_t>(geometry.k_blocks, kBlocks), stages = experts * each;
            const uint32_t rank = cute::block_rank_in_cluster(), splits = geometry.cluster.k;
            const uint32_t begin = rank * stages / splits;
            uint32_t left = (rank + 1) * stages / splits - begin, number = quotient(begin, each);
            for (uint32_t first = begin - number * each; left > 0; first = 0, ++number) {
                const uint32_t count = min(each - first, left);
                emit(number, output_tile(params).column, first * kBlocks, count * kBlocks);
                left -= count;
            }
        } else {
            const uint32_t columns = ceil_div<uint32_t>(geometry.n, Shape::kColumns);
            Tile share{.k_blocks = geometry.k_blocks};
            if (geometry.cluster.k > 1) split_k<Config>(share, 2);
            for (uint32_t index = cute::cluster_id_in_grid().x; index < experts * columns;
                 index += cute::cluster_grid_dims().x) {
                const uint32_t number = quotient(index, columns);
                emit(number, (index - number * columns) * Shape::kColumns, share.k_begin, share.k_blocks);
            }
        }
    }

private:
    DG_DEVICE static void read_choices(const moe::Choices& choices, Shared& shared, bool needs_weights) {
        constexpr int kInFlight = 2;
        const uint32_t top_k = choices.top_k, slots = round_up(top_k, 8u), lane = lane_index();
        shared.chosen[lane] = 0;
        for (uint32_t i = lane; slots != top_k && i < choices.tokens * slots; i += 32)
            shared.experts[i] = moe::kSkipped;
        __syncwarp();  // Orders those values before the ones that replace them.
#pragma unroll 1
        for (uint32_t first = lane; first - lane < choices.pairs(); first += 32 * kInFlight) {
            uint32_t places[kInFlight], weights[kInFlight] = {};
#pragma unroll
            for (int i = 0; i < kInFlight; ++i) {
                const uint32_t pair = first + 32 * i, token = top_k == 8 ? pair / 8 : quotient(pair, top_k);
                places[i] = token * (slots - top_k) + pair;
                if (needs_weights && token < choices.tokens)
                    weights[i] = choices.weights.load(choices.weights.at(0, token, pair - token * top_k));
            }
            int experts[kInFlight];
            choices.local_experts(first, 32, experts);
#pragma unroll
            for (int i = 0; i < kInFlight && first + 32 * i < choices.pairs(); ++i) {
                shared.experts[places[i]] = experts[i], shared.weights[places[i]] = choices.weights.value(weights[i]);
                if (experts[i] != moe::kSkipped) atomicOr(shared.chosen + experts[i] / 32, 1u << experts[i] % 32);
            }
        }
        __syncwarp();  // Orders all of that before its use, and before the first tile's arrival.
    }
};

}  // namespace deep_gemm
