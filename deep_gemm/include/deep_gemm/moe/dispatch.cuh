// Routes the tokens, casts each to FP8 once, and copies it to its row of every expert that it chose.
#pragma once

#include <deep_gemm/quantize/elements.cuh>
#include <deep_gemm/moe/router.cuh>

namespace deep_gemm::moe {

template <class Config>
struct Dispatch {
    using Id = typename Config::Id;
    using Words = quantize::Bf16Words;

    struct Params {
        Choices<Id> choices;
        const uint16_t* x;
        int64_t x_stride;
        uint8_t* data;  // [pairs, hidden]
        float* scales;  // [hidden / 128, scale_stride]
        int* rows;      // [tokens, top_k]
        int* ends;      // [experts]
        int hidden, scale_stride, tokens_per_cta;
    };

    static constexpr int kThreads = Router::kThreads;

    struct Shared {
        Router router;
        int rows[kThreads];  // Of the batch of tokens in hand.
    };

    static constexpr int kMinBlocks = 1;
    static constexpr int kSharedBytes = sizeof(Shared);

    static DG_DEVICE void run(const Params& params) {
        Shared& shared = dynamic_shared<Shared>();
        const Choices<Id>& choices = params.choices;
        const int thread = threadIdx.x, top_k = choices.top_k, batch = kThreads / top_k;
        const int begin = blockIdx.x * params.tokens_per_cta;
        const int end = begin + min(params.tokens_per_cta, choices.tokens - begin);
        shared.router.clear();

        wait_for_previous_grid();
        allow_next_grid();
        prefetch(params, begin, end - begin);
        const int expert_end = shared.router.seek(choices, begin * top_k);
        if (blockIdx.x == 0 && thread < choices.experts) params.ends[thread] = expert_end;

        for (int first = begin; first < end; first += batch) {
            const int tokens = min(batch, end - first), pairs = tokens * top_k, pair = first * top_k + thread;
            const int expert = thread < pairs ? choices.local_expert(choices.ids[pair]) : kSkipped;
            // The router's barriers order the last batch's reads of the rows before this write.
            const int row = shared.rows[thread] = shared.router.place(expert, pairs);
            if (thread < pairs) params.rows[pair] = row;
            __syncthreads();  // Orders the rows before their use.
            scatter(params, first, tokens, shared.rows);
        }
    }

private:
    static constexpr int kBlock = 128;  // Elements that share a scale.
    static constexpr int kPiece = 16;   // Elements that a thread casts.
    static constexpr int kLanesPerBlock = kBlock / kPiece;

    struct CastPiece {
        uint4 data;
        float scale;
    };

    // The first tokens travel to the L2 during the routing, a cache line for each thread.
    static DG_DEVICE void prefetch(const Params& params, int first, int tokens) {
        constexpr int kLine = 128 / sizeof(uint16_t);
        const int lines = params.hidden / kLine, token = threadIdx.x / lines, column = threadIdx.x % lines * kLine;
        if (token >= tokens) return;
        asm volatile("prefetch.global.L2 [%0];" ::"l"(params.x + (first + token) * params.x_stride + column));
    }

    static DG_DEVICE void scatter(const Params& params, int first, int tokens, const int* batch_rows) {
        const int top_k = params.choices.top_k, per_token = params.hidden / kPiece, pieces = tokens * per_token;
        // Warps stay whole for the shuffles: spare lanes repeat the last piece, and store nothing.
        for (int index = threadIdx.x; index - lane_index() < pieces; index += kThreads) {
            const uint32_t piece = min(index, pieces - 1), token = piece / per_token;
            const int column = piece % per_token * kPiece;
            const CastPiece cast = cast_piece(params.x + (first + token) * params.x_stride + column);
            if (index >= pieces) continue;

            const int* rows = batch_rows + token * top_k;
            for (int slot = 0; slot < top_k; ++slot) {
                const int64_t row = rows[slot];
                if (row != kSkipped) *reinterpret_cast<uint4*>(params.data + row * params.hidden + column) = cast.data;
            }
            float* scales = params.scales + int64_t(column / kBlock) * params.scale_stride;
#pragma unroll 1
            for (int slot = index % kLanesPerBlock; slot < top_k; slot += kLanesPerBlock) {
                if (rows[slot] != kSkipped) scales[rows[slot]] = cast.scale;
            }
        }
    }

    // Gives the bits of `per_token_cast_to_fp8`. Neighbouring lanes hold the rest of the block.
    static DG_DEVICE CastPiece cast_piece(const uint16_t* source) {
        const uint4 low = reinterpret_cast<const uint4*>(source)[0], high = reinterpret_cast<const uint4*>(source)[1];
        const uint32_t words[] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
        uint32_t amax = words[0];
#pragma unroll
        for (int i = 1; i < kPiece / 2; ++i) amax = Words::max_magnitude(amax, words[i]);
#pragma unroll
        for (int lanes = 1; lanes < kLanesPerBlock; lanes *= 2) {
            amax = Words::max_magnitude(amax, __shfl_xor_sync(kAllLanes, amax, lanes));
        }
        const float scale = quantize::block_scale(Words::element(Words::max_magnitude(amax, amax >> 16), 0), false);
        const float multiplier = __frcp_rn(scale);

        const auto scaled = [&](int i) { return __fmul_rn(Words::element(words[i / 2], i % 2), multiplier); };
        const auto packed = [&](int i) {
            return quantize::pack_fp8(scaled(i), scaled(i + 1), scaled(i + 2), scaled(i + 3));
        };
        return {{packed(0), packed(4), packed(8), packed(12)}, scale};
    }
};

}  // namespace deep_gemm::moe
