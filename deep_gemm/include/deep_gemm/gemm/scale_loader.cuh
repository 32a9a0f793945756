// The warp that brings the scales into the wide kernel's stages.
#pragma once

#include <deep_gemm/gemm/wide_shape.cuh>

namespace deep_gemm {

// Brings one scale for each of a tile's rows, block after block of K.
template <int kMaxRows>
class RowScaleStream {
public:
    DG_DEVICE RowScaleStream(const Scales& scales, int batch, int first, int count, int k_block, int total_rows)
        : scales_(scales),
          from_(scales.at(batch, first & ~3, k_block)),
          count_(count > 0 ? count + first % 4 : 0),
          bulk_(scales.is_column_major_aligned() && count > 0),
          overhangs_((first & ~3) + round_up(count_, 4) > total_rows) {}

    // A whole warp calls this. Returns the bytes for which the barrier must still be told to wait.
    DG_DEVICE int load(float* to, Barrier& full, bool last_block) {
        const float* from = from_;
        from_ += scales_.block_stride;
        // A bulk copy rounds up to four rows. Only in the last block could that leave the tensor.
        if (bulk_ && !(overhangs_ && last_block)) {
            const int bytes = round_up(count_, 4) * sizeof(float);
            if (cute::elect_one_sync()) copy_bulk(to, from, bytes, full);
            return bytes;
        }
        const uint32_t lane = fresh_lane_index();
        from += lane * scales_.row_stride;
#pragma unroll
        for (int row = 0; row < kMaxRows; row += 32, from += 32 * scales_.row_stride)
            if (row + lane < count_) copy_async(to + row + lane, from);
        full.hold_for_async_copies();
        return 0;
    }

private:
    const Scales& scales_;
    const float* from_;
    int count_;
    bool bulk_, overhangs_;
};

// Brings the scales of the blocks of `b` that a tile spans. Each lane reads those of one block of K, 32 at a time.
template <class Config>
class BlockScaleStream {
    using Shape = WideShape<Config>;

    static constexpr int kSide = Config::kScaleColumns;
    static constexpr int kSpan = ceil_div(kSide - Shape::kRunColumns + Shape::kColumns, kSide);

public:
    DG_DEVICE BlockScaleStream(const Operands& operands, const Tile& tile) : operands_(operands), tile_(tile) {}

    DG_DEVICE void fetch(int block) {
        if (block % 32 != 0) return;
        const int k_block = tile_.k_begin + min(block + lane_index(), tile_.k_blocks - 1), n = operands_.n;
        const float* from[kSpan];
#pragma unroll
        for (int i = 0; i < kSpan; ++i) {
            const uint32_t row = min(b_row<Config>(tile_.column, kSide * i, n), n - 1);
            prefetch_to_l2(from[i] = operands_.scale_b.at(tile_.b_batch, row / kSide, k_block));
        }
        wait_for_previous_grid();  // Also on behalf of the row scales, which follow.
#pragma unroll
        for (int i = 0; i < kSpan; ++i) held_[i] = *from[i];
    }

    DG_DEVICE void write(float* runs, int block) const {
        if (lane_index() != block % 32) return;
        const int offset = Shape::kRunColumns == kSide ? 0 : tile_.column % kSide;
#pragma unroll
        for (int run = 0; run < Shape::kRuns; ++run) {
            const int column = run * Shape::kRunColumns, early = column / kSide, late = min(early + 1, kSpan - 1);
            runs[run] = column % kSide + offset < kSide ? held_[early] : held_[late];
        }
    }

private:
    const Operands& operands_;
    const Tile& tile_;
    float held_[kSpan];
};

// A whole warp runs this.
template <class Config>
DG_DEVICE void load_scales(const Operands& operands, WideShared<Config>& shared) {
    using Shape = WideShape<Config>;
    constexpr bool kColumnScales = Config::kScaleColumns == 1;
    RingCursor ring;
    for (uint32_t index = 0;; shared.queue.release_as_warp(index++)) {
        const Tile& tile = shared.queue.wait(index);
        if (tile.rows == Tile::kNoMore) break;

        RowScaleStream<Shape::kRows + (Config::Scheduler::kRaggedRows ? 3 : 0)> rows(
            operands.scale_a, tile.a_batch, tile.row, tile.rows, tile.k_begin, operands.m);
        RowScaleStream<Shape::kColumns> columns(operands.scale_b, tile.b_batch, tile.column,
                                                min(operands.n - tile.column, Shape::kColumns), tile.k_begin,
                                                operands.n);
        BlockScaleStream<Config> blocks(operands, tile);
        const int k_blocks = uniform(tile.k_blocks);
        if constexpr (kColumnScales) wait_for_previous_grid();
#pragma unroll 1
        for (int block = 0; block < k_blocks; ++block, ring.advance(operands.stages)) {
            auto& stage = shared.scales[ring.stage];
            Barrier& full = shared.barriers[ring.stage].full;
            if constexpr (!kColumnScales) blocks.fetch(block);
            ring.wait_until_empty(shared.barriers);
            int bytes = rows.load(stage.rows, full, block == k_blocks - 1);
            if constexpr (kColumnScales)
                bytes += columns.load(stage.runs, full, block == k_blocks - 1);
            else
                blocks.write(stage.runs, block);
            __syncwarp();  // Every lane's write and hold comes before the arrival, which may end the phase.
            if (cute::elect_one_sync()) full.arrive_expecting(bytes);
        }
    }
}

}  // namespace deep_gemm
