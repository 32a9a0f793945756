// Each warp stages its own 16 rows in shared memory and sends them on: no barrier between warps.
#pragma once

#include <deep_gemm/epilogues/output.cuh>
#include <deep_gemm/gemm/wide_shape.cuh>

namespace deep_gemm {

// With `kBytes` 2 the rows are staged in the output's own 16-bit type, which TMA must be able to store.
// With 4 they stay FP32, and go to any output.
template <class Config, int kBytes>
class StagedEpilogue {
    using Shape = WideShape<Config>;
    using Values = typename Shape::Values;

    static constexpr int kColumns = Config::kStoreColumns, kRowBytes = kColumns * kBytes, kRowUnits = kRowBytes / 16;
    // The staged rows are cut into boxes as wide as the best swizzle that divides them; if none does, into one.
    static constexpr int kBoxBytes = kRowBytes % 128 == 0 ? 128 : kRowBytes % 64 == 0 ? 64 : kRowBytes;
    static_assert(Shape::kStepColumns % kColumns == 0 && kColumns % 16 == 0);

    struct Place {
        int batch, row, column, rows;
    };

public:
    static constexpr bool kSingleTile = false, kGated = false, kMayAdd = kBytes == 4;

    struct Shared {
        alignas(1024) uint8_t rows[Shape::kMathWarps][kWarpRows * kRowBytes];

        DG_DEVICE void init(int) {}
    };

    DG_DEVICE StagedEpilogue(const Output& output, Shared& shared, int warp, int)
        : output_(output),
          buffer_(shared.rows[warp]),
          warp_(warp),
          plain_(kBytes == 2 && uniform<int>(output.is_plain() && output.alpha == 1)) {}

    // A whole warpgroup stores one step of a tile. It may change that step's totals.
    DG_DEVICE void store(const Tile& tile, int step, Values (&totals)[Shape::kSteps]) {
        Values& values = totals[step];
        lane_ = fresh_lane_index();
        const int slab_row = Shape::slab_row(warp_ / 4, step), row = slab_row + warp_ % 4 * kWarpRows;
        const Place place{tile.d_batch, tile.row + row, tile.column + Shape::step_column(step), tile.rows - row};
        if (place.rows > 0 && place.column < output_.columns)
            plain_ ? store_rows<true>(place, values) : store_rows<false>(place, values);
        if constexpr (Config::Scheduler::kRaggedRows) {
            static_assert(Shape::kColumnSteps == 1, "a slab is signalled after its only step");
            if (output_.signal && slab_row < tile.rows && tile.column < output_.columns)
                signal(tile.d_batch, tile.row + slab_row);
        }
    }

    // Brings what the tile will be added to into L2, a strip of rows for each of its last blocks of K. Otherwise all
    // CTAs would wait for memory at once, at the end of their tiles. A whole warp calls this.
    DG_DEVICE static void prefetch(const Output& output, const Tile& tile, int blocks_left) {
        const int row = blocks_left * kWarpRows;
        if (output.route != Output::kTmaAdd || row >= tile.rows) return;
#pragma unroll
        for (int column = 0; column < Shape::kColumns; column += kBoxBytes / kBytes)
            if (cute::elect_one_sync()) output.map.prefetch(tile.column + column, tile.row + row, tile.d_batch);
    }

    // Shared memory must outlive the copy engine's reads of it.
    DG_DEVICE void finish() { cute::tma_store_wait<0>(); }

private:
    // Nothing hides the last tile's store, so the usual output has a short path of its own.
    template <bool kPlain>
    DG_DEVICE void store_rows(const Place& place, Values& values) {
        if (!kPlain && (output_.alpha != 1 || output_.bias.data)) scale_and_bias(place.column, values);
#pragma unroll
        for (int first = 0; first < Shape::kStepColumns; first += kColumns) {
            wait_for_buffer();
            stage<kPlain>(values, first / 2);
            send<kPlain>({place.batch, place.row, place.column + first, place.rows});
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

    DG_DEVICE void scale_and_bias(int column, Values& values) {
        // The bias passes through the buffer, from the lanes that read it to those that hold its columns.
        wait_for_buffer();
#pragma unroll 1
        for (int i = lane_; i < Shape::kStepColumns / 4; i += 32)
            reinterpret_cast<float4*>(buffer_)[i] = output_.bias_of(column + 4 * i);
        __syncwarp();
#pragma unroll
        for (int i = 0; i < Values::kValues; ++i) {
            const float2 bias = reinterpret_cast<const float2*>(buffer_)[i / 4 * 4 + lane_ % 4];
            values[i] = fmaf(output_.alpha, values[i], i % 2 ? bias.y : bias.x);
        }
    }

    template <bool kPlain>
    DG_DEVICE void stage(Values& values, int first) {
        if constexpr (kBytes == 4) {
#pragma unroll
            for (int i = 0; i < kColumns / 2; i += 2)
                reinterpret_cast<float2*>(unit(lane_ / 4 + i % 4 * 4, i / 4 * 2 + lane_ % 4 / 2))[lane_ % 2] = {
                    values[first + i], values[first + i + 1]};
        } else if (kPlain || output_.d.dtype == Dtype::kBfloat16) {
            stage_packed<Dtype::kBfloat16>(values, first);
        } else {
            stage_packed<Dtype::kFloat16>(values, first);
        }
    }

    template <Dtype kDtype>
    DG_DEVICE void stage_packed(Values& values, int first) {
        const auto pair = [&](int i) { return pack_pair<kDtype>(values[first + i], values[first + i + 1]); };
#pragma unroll
        for (int i = 0; i < kColumns / 2; i += 8) {
            auto* to = reinterpret_cast<cute::uint128_t*>(unit(lane_ % 16, i / 4 + lane_ / 16));
            cute::SM90_U32x4_STSM_N::copy(pair(i), pair(i + 2), pair(i + 4), pair(i + 6), *to);
        }
    }

    template <bool kPlain>
    DG_DEVICE void send(const Place& place) {
        fence_before_copy_engine();
        __syncwarp();
        // TMA stops at the tensor's last row, but not at a group's.
        const bool cut_short = Config::Scheduler::kRaggedRows && place.rows < kWarpRows;
        if (cut_short || (kBytes == 4 && !output_.has_map)) return send_by_threads(place);
        if (lane_ != 0) return;
#pragma unroll
        for (int box = 0; box < kRowBytes / kBoxBytes; ++box) {
            const uint8_t* from = buffer_ + box * kWarpRows * kBoxBytes;
            const int logical = place.column + box * kBoxBytes / kBytes;
            const int column = kPlain ? logical : output_.heads.place(logical);
            if (kBytes == 4 && output_.route == Output::kTmaAdd)
                output_.map.add(from, column, place.row, place.batch);
            else
                output_.map.store(from, column, place.row, place.batch);
        }
        cute::tma_store_arrive();
    }

    DG_DEVICE void send_by_threads(const Place& place) {
        if (kBytes == 4 && output_.c.data) {  // The loop below has only one load in flight.
#pragma unroll 1
            for (int column = lane_ / kWarpRows * 16; column < kColumns; column += 32)
                if (lane_ % kWarpRows < place.rows && place.column + column < output_.columns)
                    prefetch_to_l1(output_.c.at(place.batch, place.row + lane_ % kWarpRows, place.column + column));
        }
#pragma unroll 1
        for (uint32_t i = lane_; i < min(place.rows, kWarpRows) * kRowUnits; i += 32) {
            const int row = i / kRowUnits, column = place.column + i % kRowUnits * (16 / kBytes);
            const float4 staged = *reinterpret_cast<const float4*>(unit(row, i % kRowUnits));
            if constexpr (kBytes == 4)
                output_.write(place.batch, place.row + row, column, staged);
            else if (column < output_.columns)
                *reinterpret_cast<float4*>(output_.d.at(place.batch, place.row + row, column)) = staged;
        }
    }

    DG_DEVICE void signal(int batch, int row) {
        finish_tma_stores();
        // Puts the stores of all four warps before the release below.
        cutlass::arch::NamedBarrier::sync(128, warp_ / 4);
        if (threadIdx.x % 128 != 0) return;
        int* counter = output_.signal + int64_t(batch) * output_.signals_per_batch + row / kSlabRows;
        asm volatile("red.release.gpu.global.add.s32 [%0], 1;" ::"l"(counter) : "memory");
    }

    const Output& output_;
    uint8_t* buffer_;
    int warp_, lane_;
    const bool plain_;  // Read once: a first look at any line of the parameters takes 100 clocks.
};

}  // namespace deep_gemm
