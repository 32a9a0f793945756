// Producer warps that cast the 16-bit rows of a few tokens into the swap-AB kernel's stages, and bring all the scales.
// Every tile casts its rows again, which for so few costs less than another launch.
#pragma once

#include <deep_gemm/loaders/scale_loader.cuh>
#include <deep_gemm/quantize/piece.cuh>

namespace deep_gemm {

// It works with `RoutedScheduler`, and takes only the tokens that chose a tile's expert. The warps take the stages in
// turn. There must be at least as many stages as warps, or one could mistake a barrier's phase for the one before last.
template <class Config>
struct CastingLoader : NoScales {
    using Shape = typename Config::Shape;
    using Scheduler = typename Config::Scheduler;
    using Piece = quantize::Piece;

    static constexpr int kWarps = 4, kArrivals = 1, kRows = Shape::kRows, kColumns = Shape::kColumns;
    static constexpr bool kLoadsRows = true, kStoresRows = true, kHasColumnScales = true;
    static constexpr bool kGated = Config::Epilogue::kGated;
    static_assert(Shape::kStageBlocks == 2 && kColumns == kWgmmaM && kRows <= 32);

    struct Params {
        Matrix a;
        Scales b;
        Matrix bias;          // Null, or each expert's, which the routing weights multiply too.
        int k;                // A multiple of 16.
        int scale_rows_log2;  // Of the rows of `b` that share a scale.
        int weighs_rows;      // Whether the routing weights multiply this GEMM's rows.
    };

    struct alignas(16) StageScales {
        float rows[2][kRows], columns[2][kColumns];
        uint32_t live;  // A bit for each row.
        // Only the first stage of an expert's K has these.
        alignas(16) float biases[Scheduler::kSumsTiles ? kColumns : 1];
        float weights[Scheduler::kSumsTiles ? kRows : 1];
    };

    struct Shared {
        StageScales stages[Config::kMaxStages];
    };

    template <int>
    struct Factors {
        float2 pairs[kRows / 8];
        float columns[2];
        uint32_t live;

        DG_DEVICE void load(const Geometry&, SharedStorage<Config>& shared, uint32_t stage, int block, int warp) {
            const StageScales& from = shared.scales.stages[stage];
            const uint32_t half = uint32_t(block) % 2, lane = lane_index();
#pragma unroll
            for (int i = 0; i < kRows / 8; ++i)
                pairs[i] = reinterpret_cast<const float2*>(from.rows[half])[4 * i + lane % 4];
#pragma unroll
            for (int i = 0; i < 2; ++i) columns[i] = from.columns[half][warp * kWarpRows + lane / 4 + 8 * i];
            live = from.live >> lane % 4 * 2;
        }

        // The other rows of a stage hold anything, and an expert's NaN must not reach tokens that did not choose it.
        DG_DEVICE float promote(int i, float partial, float total) const {
            const float factor = (i % 2 ? pairs[i / 4].y : pairs[i / 4].x) * columns[i / 2 % 2];
            return live >> (i / 4 * 8 + i % 2) & 1 ? fmaf(factor, partial, total) : total;
        }
    };

    DG_DEVICE static void prefetch(const GemmParams<Config>& params, const Tile& tile) {
        const int row = weight_row(params, tile),
                  block = min(tile.k_begin + lane_index(), params.geometry.k_blocks - 1);
        prefetch_to_l2(params.scales.b.at(tile.b_batch, scale_row(params, row), block));
        if (has_bias(params, tile)) prefetch_to_l2(params.scales.bias.at(tile.b_batch, 0, row));
    }

    DG_DEVICE static void add_terms(const GemmParams<Config>& params, SharedStorage<Config>& shared, const Tile& tile,
                                    uint32_t stage, int warp, typename Shape::Values (&totals)[1]) {
        const StageScales& from = shared.scales.stages[stage];
        if (!has_bias(params, tile)) return;
        const int lane = lane_index();
#pragma unroll
        for (int i = 0; i < Shape::Values::kValues; ++i) {
            const int token = i / 4 * 8 + lane % 4 * 2 + i % 2, column = warp * kWarpRows + lane / 4 + i / 2 % 2 * 8;
            const float sum = fmaf(from.weights[token], from.biases[column], totals[0][i]);
            if (from.live >> token & 1) totals[0][i] = sum;
        }
    }

    DG_DEVICE static void run(const GemmParams<Config>& params, SharedStorage<Config>& shared, const Tile&, int warp) {
        wait_for_previous_grid();
        allow_next_grid();
        RingCursor ring{uint32_t(warp), 0};
        int block = 2 * warp;  // This warp's next, counted from the start of the tile in hand.
        for (uint32_t index = 0;; shared.queue.release(index++)) {
            const Tile& tile = shared.queue.wait(index);
            if (tile.rows == Tile::kNoMore) break;
            const int blocks = round_up<uint32_t>(uniform(tile.k_blocks), 2);
            if (block < blocks) fill(params, shared, tile, ring, block, blocks);
            block -= blocks;
        }
    }

private:
    DG_DEVICE static bool has_bias(const GemmParams<Config>& params, const Tile& tile) {
        return Scheduler::kSumsTiles && params.scales.bias.data && tile.k_begin == 0;
    }

    // That of the token whose number is the lane's.
    DG_DEVICE static auto route_of_lane(const GemmParams<Config>& params, SharedStorage<Config>& shared,
                                        const Tile& tile) {
        auto route = Scheduler::route(params.scheduler, shared.scheduler, lane_index(), tile.b_batch);
        if (!params.scales.weighs_rows) route.weight = 1;
        return route;
    }

    // Gate and up rows each start a block of scales of their own.
    DG_DEVICE static int scale_row(const GemmParams<Config>& params, int row) {
        const int shift = params.scales.scale_rows_log2, half = params.geometry.n / 2;
        return kGated && row >= half ? ((half - 1) >> shift) + 1 + ((row - half) >> shift) : row >> shift;
    }

    // Each half of the warp reads the scales of `b` for one block, and each of its lanes those of four columns.
    DG_DEVICE static int weight_row(const GemmParams<Config>& params, const Tile& tile) {
        return b_row<kGated>(min(tile.column + lane_index() % 16 * 4, params.geometry.n - 4), params.geometry.n);
    }

    DG_DEVICE static void bring_bias(const GemmParams<Config>& params, SharedStorage<Config>& shared, const Tile& tile,
                                     const RingCursor& ring, float weight) {
        const Matrix& bias = params.scales.bias;
        const int lane = lane_index(), last = params.geometry.n - 1;
        const uint32_t left = bias.bits(tile.b_batch, 0, min(tile.column + lane, last));
        const uint32_t right = bias.bits(tile.b_batch, 0, min(tile.column + 32 + lane, last));
        ring.wait_until_empty(shared.barriers);
        StageScales& to = shared.scales.stages[ring.stage];
        to.biases[lane] = bias.value(left), to.biases[32 + lane] = bias.value(right);
        if (lane < kRows) to.weights[lane] = weight;
    }

    // Fills this warp's stages of a tile. A lone warp waits out every instruction, so little is left in the loop.
    // Each half of the warp casts one live row at a time: both blocks of it.
    DG_DEVICE static void fill(const GemmParams<Config>& params, SharedStorage<Config>& shared, const Tile& tile,
                               RingCursor& ring, int& block, int blocks) {
        const Params& own = params.scales;
        const int lane = lane_index(), half = lane / 8 % 2, k_begin = tile.k_begin;
        const uint8_t* const of_b = own.b.at(tile.b_batch, scale_row(params, weight_row(params, tile)), 0);
        const uint8_t* const of_a = own.a.row_start(tile.a_batch, 0);
        const auto route = route_of_lane(params, shared, tile);
        const uint32_t live = __ballot_sync(kAllLanes, route.chosen);
        const auto next_row = [&](uint32_t& left) {
            const uint32_t rest = left & (left - 1), mine = lane < 16 ? left : rest;
            left = rest & (rest - 1);
            return __ffs(mine) - 1;
        };
        const auto load = [&](int row, int k) {
            return Piece::load(of_a + row * own.a.row_bytes + 2 * k, row >= 0 && k < own.k);
        };

        uint32_t other_rows = live;
        const int first_row = next_row(other_rows);
        int k = (k_begin + block) * kBlockK + lane % 16 * Piece::kValues;
        Piece next = load(first_row, k);
        const bool each_row = Config::FormatB::kPacked || own.scale_rows_log2 == 0;  // Then blocks do not differ.
        float4 columns = each_row ? own.b.read_four(of_b, 4) : float4{};
        if (block == 0 && has_bias(params, tile)) bring_bias(params, shared, tile, ring, route.weight);
#pragma unroll 1
        for (; block < blocks; ring.advance(params.geometry.stages, kWarps)) {
            const int k_block = min(k_begin + block + lane / 16, params.geometry.k_blocks - 1);
            const uint32_t of_block = each_row ? 0 : own.b.load(of_b + k_block * own.b.block_bytes);
            StageScales& scales = shared.scales.stages[ring.stage];
            block += 2 * kWarps;
            uint32_t left = other_rows;
#pragma unroll 1
            for (int row = first_row, later_row;; row = later_row) {
                const Piece piece = next;  // The one after it travels meanwhile: another row's, or the next stage's.
                const bool last = !left;
                later_row = last ? block < blocks ? first_row : -1 : next_row(left);
                next = load(later_row, last ? k += 2 * kWarps * kBlockK : k);
                const Piece::Cast cast = piece.cast<false>(own.a.dtype);
                const float weight = __shfl_sync(kAllLanes, route.weight, row);
                ring.wait_until_empty(shared.barriers);
                if (row >= 0) {  // As TMA's swizzle would place it.
                    reinterpret_cast<uint4*>(shared.stages()[ring.stage].a[half][row])[(lane ^ row) % 8] = cast.data;
                    if (lane % 8 == 0) scales.rows[half][row] = cast.scale * weight;
                }
                if (last) break;
            }
            if (!each_row) columns.x = columns.y = columns.z = columns.w = own.b.value(of_block);
            reinterpret_cast<float4*>(scales.columns)[lane] = columns;
            if (lane == 0) scales.live = live;
            __syncwarp();  // Every lane's writes come before the arrival.
            if (lane == 0) shared.barriers[ring.stage].full.arrive();
        }
    }
};

}  // namespace deep_gemm
