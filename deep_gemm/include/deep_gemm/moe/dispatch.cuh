// Sorts the pairs by expert, and casts to FP8 each token that has a pair on this GPU.
#pragma once

#include <deep_gemm/moe/router.cuh>
#include <deep_gemm/ptx/copy.cuh>
#include <deep_gemm/quantize/piece.cuh>

namespace deep_gemm::moe {

// If the GEMM is to gather its rows, a token's row of `data` is its number. Otherwise it is copied to each pair's row.
template <class Config>
struct Dispatch {
    using Piece = quantize::Piece;

    struct Params {
        Choices choices;
        Matrix x;
        uint8_t* data;                        // [rows, hidden]
        Scales scales;                        // FP32.
        int* rows;                            // [tokens, top_k]: each pair's.
        int* sources;                         // [pairs]: each row's token. Null unless the GEMM gathers.
        int* ends;                            // [experts]
        int *first_claimed, *second_claimed;  // The counters of the GEMMs' schedulers, to be zeroed.
        const uint8_t* weights;               // The first GEMM's.
        int early_lines, late_lines;          // Of those, which go to L2 before the wait and at the end.
        int hidden;
        int weighs_rows;  // Whether a pair's routing weight goes into the scales of its copy.
    };

    static constexpr int kThreads = Router::kThreads;

    // Of the batch of tokens in hand.
    struct Shared {
        Router router;
        int rows[kThreads];
        int wanted[kThreads];  // For each token, the batch's first token if it has a pair here.
    };

    static constexpr int kMinBlocks = 1;
    static constexpr int kSharedBytes = sizeof(Shared);

    static DG_DEVICE void run(const Params& params) {
        Shared& shared = dynamic_shared<Shared>();
        const Choices& choices = params.choices;
        const int thread = threadIdx.x, top_k = choices.top_k, batch = kThreads / top_k, own_token = thread / top_k;
        const int each = ceil_div<uint32_t>(choices.tokens, gridDim.x), begin = blockIdx.x * each;
        const int end = min(begin + each, choices.tokens);
        prefetch_weights(params, 0, params.early_lines);
        if (begin >= end) return;
        shared.wanted[thread] = -1;
        shared.router.clear();

        wait_for_previous_grid();
        allow_next_grid();
        prefetch(params, begin, end - begin);
        if (blockIdx.x == 0 && thread == 0) *params.first_claimed = *params.second_claimed = 0;
        const int expert_end = shared.router.seek(choices, begin * top_k);
        if (blockIdx.x == 0 && thread < choices.experts) params.ends[thread] = expert_end;

        for (int first = begin; first < end; first += batch) {
            const int tokens = min(batch, end - first), pairs = tokens * top_k, pair = first * top_k + thread;
            const int expert = thread < pairs ? choices.local_expert(pair) : kSkipped;
            // The router's barriers order the last batch's reads of shared memory before these writes.
            const int row = shared.rows[thread] = shared.router.place(expert, pairs);
            if (thread < pairs) params.rows[pair] = row;
            if (row != kSkipped) shared.wanted[own_token] = first;
            if (row != kSkipped && params.sources) params.sources[row] = first + own_token;
            __syncthreads();  // Orders the rows before their use.
            cast(params, shared, first, tokens);
        }
        prefetch_weights(params, params.early_lines, params.late_lines);
    }

private:
    // Memory would otherwise idle until the GEMM has started.
    static DG_DEVICE void prefetch_weights(const Params& params, int first_line, int lines) {
        const int each = ceil_div<uint32_t>(lines, gridDim.x), end = min(int(blockIdx.x + 1) * each, lines);
#pragma unroll 1
        for (int line = blockIdx.x * each + threadIdx.x; line < end; line += kThreads)
            prefetch_to_l2(params.weights + (first_line + line) * 128);
    }

    // The first tokens travel to the L2 during the routing, a cache line for each thread.
    static DG_DEVICE void prefetch(const Params& params, int first, int tokens) {
        const int lines = ceil_div(params.hidden, 64), token = threadIdx.x / lines;
        if (token < tokens) prefetch_to_l2(params.x.at(0, first + token, threadIdx.x % lines * 64));
    }

    // Warps stay whole for the shuffles, and each thread's next piece travels while it casts this one.
    static DG_DEVICE void cast(const Params& params, const Shared& shared, int first, int tokens) {
        const uint32_t per_token = ceil_div(params.hidden, 128) * Piece::kLanesPerBlock;
        const int token_step = kThreads / per_token, piece_step = kThreads % per_token;
        int token = threadIdx.x / per_token, piece = threadIdx.x % per_token;
        const auto is_wanted = [&] { return token < tokens && shared.wanted[token] == first; };
        const auto load = [&](bool wanted) {
            const int column = piece * Piece::kValues;
            return Piece::load(params.x.row_start(0, first + token) + 2 * column, wanted && column < params.hidden);
        };
        bool wanted = is_wanted();
        for (Piece next = load(wanted); uniform(token) < tokens;) {
            const Piece own = next;
            const int own_token = token, own_piece = piece;
            const bool stores = wanted;
            token += token_step, piece += piece_step;
            if (piece >= per_token) piece -= per_token, ++token;
            next = load(wanted = is_wanted());
            if (const int later = token + 2 * token_step + 1;
                piece % 4 == 0 && later < tokens && shared.wanted[later] == first)
                prefetch_to_l2(params.x.row_start(0, first + later) +
                               2 * min(piece * Piece::kValues, params.hidden - 1));
            if (!__any_sync(kAllLanes, stores)) continue;
            const Piece::Cast cast = own.cast(params.x.dtype);
            if (stores)
                store(params, shared.rows + own_token * params.choices.top_k, first + own_token, own_piece, cast);
        }
    }

    static DG_DEVICE void store(const Params& params, const int* rows, int token, int piece, const Piece::Cast& cast) {
        const int column = piece * Piece::kValues, top_k = params.choices.top_k;
        const auto store_data = [&](int64_t row) {
            if (column < params.hidden)
                *reinterpret_cast<uint4*>(params.data + row * params.hidden + column) = cast.data;
        };
        const auto store_scale = [&](int row, float scale) { params.scales.write(0, row, column / 128, scale); };
        if (params.sources) {
            store_data(token);
            if (piece % Piece::kLanesPerBlock == 0) store_scale(token, cast.scale);
            return;
        }
        for (int slot = 0; slot < top_k; ++slot)
            if (rows[slot] != kSkipped) store_data(rows[slot]);
#pragma unroll 1
        for (int slot = piece % Piece::kLanesPerBlock; slot < top_k; slot += Piece::kLanesPerBlock) {
            if (rows[slot] != kSkipped)
                store_scale(rows[slot],
                            params.weighs_rows ? cast.scale * params.choices.weight(token, slot) : cast.scale);
        }
    }
};

}  // namespace deep_gemm::moe
