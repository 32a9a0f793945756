// The warp that brings the scales into the wide kernel's stages.
#pragma once

#include <deep_gemm/gemm/wide_shape.cuh>

namespace deep_gemm {

// Brings one scale for each of a tile's rows, block after block of K.
template <int kMaxRows>
class RowScaleStream {
public:
    DG_DEVICE RowScaleStream(const Scales& scales, const Tile& tile, int batch, int first, int count, int total_rows)
        : scales_(scales),
          from_(scales.at(batch, first & ~3, tile.k_begin)),
          count_(count > 0 ? count + first % 4 : 0) {
        // A bulk copy rounds up to four rows. Only in the last block could that leave the tensor.
        const bool overhangs = (first & ~3) + round_up(count_, 4) > total_rows;
        bulk_blocks_ = scales.is_column_major_aligned() && count > 0 ? tile.k_blocks - overhangs : 0;
    }

    // So many of the tile's first blocks travel by bulk copy.
    DG_DEVICE int bulk_blocks() const { return bulk_blocks_; }

    DG_DEVICE int bulk_bytes() const { return round_up<uint32_t>(count_, 4) * sizeof(float); }

    DG_DEVICE void skip(int blocks) { from_ += blocks * scales_.block_stride; }

    // A whole warp calls this. Returns the bytes for which the barrier must still be told to wait.
    DG_DEVICE int load(float* to, Barrier& full, bool in_bulk) {
        const float* from = from_;
        from_ += scales_.block_stride;
        if (in_bulk) {
            if (cute::elect_one_sync()) copy_bulk(to, from, bulk_bytes(), full);
            return bulk_bytes();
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
    int count_, bulk_blocks_;
};

// Brings the scale of `b` for each of a tile's runs of columns. Each lane reads those of one block of K, 32 at a time.
template <class Config>
class BlockScaleStream {
    using Shape = WideShape<Config>;

public:
    DG_DEVICE BlockScaleStream(const Operands& operands, const Tile& tile) : operands_(operands), tile_(tile) {}

    DG_DEVICE void fetch(int block) {
        const int k_block = tile_.k_begin + min(block + lane_index(), tile_.k_blocks - 1), n = operands_.n;
        const float* const first = operands_.scale_b.at(tile_.b_batch, 0, k_block);
        const auto of_run = [&, column = tile_.column](int run) {
            const uint32_t row = min(b_row<Config>(column, run * Shape::kRunColumns, n), n - 1);
            return first + row / Config::kScaleColumns * operands_.scale_b.row_stride;
        };
        prefetch_to_l2(of_run(0));
        if (Shape::kRuns > 1) prefetch_to_l2(of_run(Shape::kRuns - 1));
        wait_for_previous_grid();  // Also on behalf of the row scales, which follow.
#pragma unroll
        for (int run = 0; run < Shape::kRuns; ++run) held_[run] = *of_run(run);
    }

    // This lane's block.
    DG_DEVICE void write(float* runs) const {
#pragma unroll
        for (int run = 0; run < Shape::kRuns; ++run) runs[run] = held_[run];
    }

private:
    const Operands& operands_;
    const Tile& tile_;
    float held_[Shape::kRuns];
};

template <class Config>
using RowScalesOfA = RowScaleStream<WideShape<Config>::kRows + (Config::Scheduler::kRaggedRows ? 3 : 0)>;

// Asks for the scales of all the empty ring at once: a little later they would queue behind megabytes of tiles.
// Returns the number of stages filled.
template <class Config>
DG_DEVICE int fill_empty_ring(const Operands& operands, WideShared<Config>& shared, const Tile& tile) {
    RowScalesOfA<Config> rows(operands.scale_a, tile, tile.a_batch, tile.row, tile.rows, operands.m);
    const int stages = min(operands.stages, rows.bulk_blocks());
    if (stages <= 0) return 0;
    BlockScaleStream<Config> blocks(operands, tile);
    blocks.fetch(0);
#pragma unroll 1
    for (int stage = 0; stage < stages; ++stage)
        rows.load(shared.scales[stage].rows, shared.barriers[stage].full, true);
    if (const int stage = lane_index(); stage < stages) {
        blocks.write(shared.scales[stage].runs);
        shared.barriers[stage].full.arrive_expecting(rows.bulk_bytes());
    }
    __syncwarp();
    return stages;
}

// A whole warp runs this.
template <class Config>
DG_DEVICE void load_scales(const Operands& operands, WideShared<Config>& shared, const Tile& first) {
    using Shape = WideShape<Config>;
    constexpr bool kColumnScales = Config::kScaleColumns == 1;
    int filled = 0;
    if constexpr (!kColumnScales && !Config::Scheduler::kReadsLayout)
        filled = fill_empty_ring(operands, shared, first.in_uniform_registers());
    RingCursor ring = filled < operands.stages ? RingCursor{uint32_t(filled), 0} : RingCursor{0, 1};
    uint32_t has_readers = 0;
    for (uint32_t index = 0;; shared.queue.release(index++), filled = 0) {
        const Tile& tile = shared.queue.wait(index);
        if (tile.rows == Tile::kNoMore) break;

        RowScalesOfA<Config> rows(operands.scale_a, tile, tile.a_batch, tile.row, tile.rows, operands.m);
        rows.skip(filled);
        RowScaleStream<Shape::kColumns> columns(operands.scale_b, tile, tile.b_batch, tile.column,
                                                min(operands.n - tile.column, Shape::kColumns), operands.n);
        BlockScaleStream<Config> blocks(operands, tile);
        int fetched = 0;
        const auto fill_stage = [&](int block, bool rows_in_bulk, bool columns_in_bulk) {
            auto& stage = shared.scales[ring.stage];
            Barrier& full = shared.barriers[ring.stage].full;
            ring.wait_until_empty(shared.barriers);
            has_readers |= ring.phase;  // The first lap needs no fence, which would also wait for `fetch`.
            if (has_readers && (rows_in_bulk || columns_in_bulk)) fence_before_copy_engine();
            int bytes = rows.load(stage.rows, full, rows_in_bulk);
            if constexpr (kColumnScales)
                bytes += columns.load(stage.runs, full, columns_in_bulk);
            else if (lane_index() == block - fetched)
                blocks.write(stage.runs);
            __syncwarp();  // Every lane's write and hold comes before the arrival, which may end the phase.
            if (cute::elect_one_sync()) full.arrive_expecting(bytes);
            ring.advance(operands.stages);
        };

        const int k_blocks = uniform(tile.k_blocks), bulk_rows = uniform(rows.bulk_blocks());
        const int bulk_columns = kColumnScales ? uniform(columns.bulk_blocks()) : 0;
        if constexpr (kColumnScales) wait_for_previous_grid();
#pragma unroll 1
        for (int block = filled; block < k_blocks;) {
            const int end = kColumnScales ? k_blocks : min(block + 32, k_blocks);
            if constexpr (!kColumnScales) {
                blocks.fetch(fetched = block);
#pragma unroll 1  // The usual case has a short loop of its own, to keep up with small tiles.
                for (; block < min(end, bulk_rows); ++block) fill_stage(block, true, false);
            }
#pragma unroll 1
            for (; block < end; ++block) fill_stage(block, kColumnScales && block < bulk_rows, block < bulk_columns);
        }
    }
}

}  // namespace deep_gemm
