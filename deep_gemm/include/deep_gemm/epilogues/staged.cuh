// Each warp of a standard tile stages its own 16 rows in shared memory and sends them on: no barrier between warps.
#pragma once

#include <cute/arch/copy_sm75.hpp>
#include <deep_gemm/epilogues/linear.cuh>

namespace deep_gemm {

// With `kBytes` 2 the rows are staged in the output's own 16-bit type, which TMA must be able to store.
// With 4 they stay FP32, and go to any output. A warp stages kColumns at a time.
// With kAdds, a 16-bit `c` that is laid out as `d` comes in through the same buffer.
template <class Config, int kBytes, int kColumns, bool kAdds>
class StagedEpilogue : public LinearEpilogue<Config> {
    using Shape = typename Config::Shape;
    using Values = typename Shape::Values;

    static constexpr int kRowBytes = kColumns * kBytes, kRowUnits = kRowBytes / 16;
    // The staged rows are cut into boxes as wide as the best swizzle that divides them; if none does, into one.
    static constexpr int kBoxBytes = kRowBytes % 128 == 0 ? 128 : kRowBytes % 64 == 0 ? 64 : kRowBytes;
    static_assert(!Shape::kSwapAB && Shape::kStepColumns % kColumns == 0 && kColumns % 16 == 0);
    static_assert(!kAdds || kBytes == 2);

    struct Place {
        int batch, row, column, rows;
    };

public:
    struct Params {
        TensorMap map;
        LinearOutput output;
        int* signal;  // Null, or a counter for each 64 rows of each matrix, which counts their finished tiles.
        int signals_per_batch;
        int has_map;  // Whether rows are staged in the dtype of `d`, and TMA can store them.
    };

    struct Shared {
        alignas(1024) uint8_t rows[Shape::kMathWarps][kWarpRows * kRowBytes];
    };

    DG_DEVICE static void prefetch_descriptors(const Params& params) {
        if (params.has_map) params.map.prefetch_descriptor();
    }

    DG_DEVICE StagedEpilogue(const Params& params, const Geometry&, Shared& shared, int warp)
        : params_(params),
          output_(params.output),
          buffer_(shared.rows[warp]),
          warp_(warp),
          plain_(kBytes == 2 && !kAdds &&
                 uniform<int>(output_.is_plain() && output_.terms.are_trivial<Config>() && output_.terms.alpha == 1)) {}

    // A whole warpgroup stores one step of a tile. It may change that step's totals.
    DG_DEVICE void store(const Tile& tile, int step, Values (&totals)[Shape::kSteps]) {
        Values& values = totals[step];
        lane_ = fresh_lane_index();
        const int step_row = Shape::step_row(warp_ / 4, step), row = step_row + warp_ % 4 * kWarpRows;
        const Place place{tile.d_batch, tile.row + row, tile.column + Shape::step_column(step), tile.rows - row};
        if (place.rows > 0 && place.column < output_.columns())
            plain_ ? store_rows<true>(tile, place, values) : store_rows<false>(tile, place, values);
        if constexpr (Config::Scheduler::kRaggedRows) {
            static_assert(Shape::kColumnSteps == 1, "64 rows are signalled after their only step");
            if (params_.signal && step_row < tile.rows && tile.column < output_.columns())
                signal(tile.d_batch, tile.row + step_row);
        }
    }

    // Brings what the tile will be added to into L2, a strip of rows for each of its last blocks of K. Otherwise all
    // CTAs would wait for memory at once, at the end of their tiles.
    DG_DEVICE static void on_load(const Params& params, const Tile& tile, int blocks_left) {
        const int row = blocks_left * kWarpRows;
        if constexpr (kAdds) {
            const int own = row + lane_index() % kWarpRows,
                      end = min(tile.column + Shape::kColumns, params.output.columns());
#pragma unroll 1
            for (int column = tile.column + lane_index() / kWarpRows * 64; own < tile.rows && column < end;
                 column += 128)
                prefetch_to_l2(params.output.c.row_start(tile.d_batch, tile.row + own) + 2 * column);
        } else if constexpr (kBytes == 4) {
            if (params.output.store != LinearOutput::kTmaAdd || row >= tile.rows) return;
#pragma unroll
            for (int column = 0; column < Shape::kColumns; column += kBoxBytes / kBytes)
                if (cute::elect_one_sync()) params.map.prefetch(tile.column + column, tile.row + row, tile.d_batch);
        }
    }

    // Shared memory must outlive TMA's reads of it.
    DG_DEVICE void finish() { cute::tma_store_wait<0>(); }

private:
    // Nothing hides the last tile's store, so the usual output has a short path of its own.
    template <bool kPlain>
    DG_DEVICE void store_rows(const Tile& tile, const Place& place, Values& values) {
        if (!kPlain && (output_.terms.alpha != 1 || !output_.terms.are_trivial<Config>())) {
            wait_for_buffer();
            output_.terms.apply<Config, false>(values, tile.b_batch, place.column, buffer_, lane_);
        }
#pragma unroll
        for (int first = 0; first < Shape::kStepColumns; first += kColumns) {
            const Place part{place.batch, place.row, place.column + first, place.rows};
            wait_for_buffer();
            if constexpr (kAdds) fetch_c(part);
            stage<kPlain>(values, first / 2);
            send<kPlain>(part);
        }
    }

    // Orders the last round's reads, by lane 0's TMA stores or by any lane, before new writes.
    DG_DEVICE void wait_for_buffer() {
        cute::tma_store_wait<0>();
        __syncwarp();
    }

    // Where the buffer keeps 16 bytes of a row.
    DG_DEVICE uint8_t* unit(int row, int index) const {
        constexpr int kBoxUnits = kBoxBytes / 16;
        const int twist = kBoxBytes == 128 ? row % 8 : kBoxBytes == 64 ? row / 2 % 4 : 0;
        return buffer_ + (index / kBoxUnits * kWarpRows + row) * kBoxBytes + (index % kBoxUnits ^ twist) * 16;
    }

    DG_DEVICE void fetch_c(const Place& place) {
#pragma unroll 2
        for (uint32_t i = lane_; i < kWarpRows * kRowUnits; i += 32) {
            const int row = i / kRowUnits, column = place.column + i % kRowUnits * 8;
            if (row < place.rows && column < output_.columns())
                copy_async_16(cute::cast_smem_ptr_to_uint(unit(row, i % kRowUnits)),
                              output_.c.row_start(place.batch, place.row + row) + 2 * column, 16);
        }
        wait_for_async_copies();
        __syncwarp();  // Each lane reads what the others fetched.
    }

    template <bool kPlain>
    DG_DEVICE void stage(Values& values, int first) {
        if constexpr (kBytes == 4) {
#pragma unroll
            for (int i = 0; i < kColumns / 2; i += 2)
                reinterpret_cast<float2*>(unit(lane_ / 4 + i % 4 * 4, i / 4 * 2 + lane_ % 4 / 2))[lane_ % 2] = {
                    values[first + i], values[first + i + 1]};
        } else if (kPlain || output_.d.dtype == Dtype::kBfloat16) {
            stage_16_bit<Dtype::kBfloat16>(values, first);
        } else {
            stage_16_bit<Dtype::kFloat16>(values, first);
        }
    }

    template <Dtype kDtype>
    DG_DEVICE void stage_16_bit(Values& values, int first) {
        const auto pair = [&](int i, uint32_t c) {
            const float low = values[first + i], high = values[first + i + 1];
            return kAdds ? pack_pair<kDtype>(__fadd_rn(low, widen(kDtype, c)), __fadd_rn(high, widen(kDtype, c >> 16)))
                         : pack_pair<kDtype>(low, high);
        };
#pragma unroll
        for (int i = 0; i < kColumns / 2; i += 8) {
            auto* to = reinterpret_cast<cute::uint128_t*>(unit(lane_ % 16, i / 4 + lane_ / 16));
            uint32_t c[4] = {};
            if constexpr (kAdds) cute::SM75_U32x4_LDSM_N::copy(*to, c[0], c[1], c[2], c[3]);
            cute::SM90_U32x4_STSM_N::copy(pair(i, c[0]), pair(i + 2, c[1]), pair(i + 4, c[2]), pair(i + 6, c[3]), *to);
        }
    }

    template <bool kPlain>
    DG_DEVICE void send(const Place& place) {
        fence_proxy_async();
        __syncwarp();
        // TMA stops at the tensor's last row, but not at a group's.
        const bool cut_short = Config::Scheduler::kRaggedRows && place.rows < kWarpRows;
        if (cut_short || (kBytes == 4 && !params_.has_map)) return send_by_threads(place);
        if (lane_ != 0) return;
#pragma unroll
        for (int box = 0; box < kRowBytes / kBoxBytes; ++box) {
            const uint8_t* from = buffer_ + box * kWarpRows * kBoxBytes;
            const int logical = place.column + box * kBoxBytes / kBytes;
            const int column = kPlain ? logical : output_.heads.place(logical);
            if (kBytes == 4 && output_.store == LinearOutput::kTmaAdd)
                params_.map.add(from, column, place.row, place.batch);
            else
                params_.map.store(from, column, place.row, place.batch);
        }
        cute::tma_store_arrive();
    }

    DG_DEVICE void send_by_threads(const Place& place) {
        if (kBytes == 4 && output_.c.data) {  // The loop below has only one load in flight.
#pragma unroll 1
            for (int column = lane_ / kWarpRows * 16; column < kColumns; column += 32)
                if (lane_ % kWarpRows < place.rows && place.column + column < output_.columns())
                    prefetch_to_l1(output_.c.at(place.batch, place.row + lane_ % kWarpRows, place.column + column));
        }
#pragma unroll 1
        for (uint32_t i = lane_; i < min(place.rows, kWarpRows) * kRowUnits; i += 32) {
            const int row = i / kRowUnits, column = place.column + i % kRowUnits * (16 / kBytes);
            const float4 staged = *reinterpret_cast<const float4*>(unit(row, i % kRowUnits));
            if constexpr (kBytes == 4)
                output_.write(place.batch, place.row + row, column, staged);
            else if (column < output_.columns())
                *reinterpret_cast<float4*>(output_.d.at(place.batch, place.row + row, column)) = staged;
        }
    }

    DG_DEVICE void signal(int batch, int row) {
        finish_tma_stores();
        // Puts the stores of all four warps before the release below.
        named_barrier_sync(128, warp_ / 4);
        if (threadIdx.x % 128 != 0) return;
        int* counter = params_.signal + int64_t(batch) * params_.signals_per_batch + row / kWgmmaM;
        asm volatile("red.release.gpu.global.add.s32 [%0], 1;" ::"l"(counter) : "memory");
    }

    const Params& params_;
    const LinearOutput& output_;
    uint8_t* buffer_;
    int warp_, lane_;
    const bool plain_;  // Read once: a first look at any line of the parameters takes 100 clocks.
};

}  // namespace deep_gemm
