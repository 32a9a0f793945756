// The two warps that fill the wide kernel's stages: one brings the operands, the other their scales.
#pragma once

#include <deep_gemm/gemm/wide_shape.cuh>

namespace deep_gemm {

// One thread runs this.
template <class Config, class Params>
DG_DEVICE void load_operands(const Params& params, WideShared<Config>& shared) {
    using Shape = WideShape<Config>;
    const Operands& operands = params.operands;
    const bool share_a = params.team.along_n > 1, share_b = params.team.along_m > 1;
    const int rank = cute::block_rank_in_cluster(), box_rows = params.box_rows;
    const int b_offset = share_b ? rank * (Shape::kColumns / 2) : 0;

    if constexpr (!Config::Scheduler::kReadsLayout) {
        const Tile& first = shared.queue.wait(0);
        const int blocks = first.rows > 0 ? min(first.k_blocks, operands.prefetch_blocks) : 0;
#pragma unroll 1
        for (int i = 0; i < blocks; ++i) operands.b.prefetch((first.k_begin + i) * kBlockK, first.column + b_offset, 0);
    }
    wait_for_previous_grid();
    if (!operands.late) allow_next_grid();

    RingCursor ring;
    for (uint32_t index = 0;; ++index) {
        const Tile tile = shared.queue.wait(index);
        shared.queue.release(index);
        if (tile.rows == Tile::kNoMore) break;

        const TensorMap *a = &operands.a, *b = &operands.b;
        int k = tile.k_begin * kBlockK;
        if constexpr (Config::Scheduler::kMapsPerGroup) {
            if (params.scheduler.maps) {
                a = params.scheduler.maps + 2 * tile.d_batch, b = a + 1, k = 0;
                // The descriptor cache may hold what an earlier call kept at these addresses.
                cute::tma_descriptor_fence_acquire(reinterpret_cast<const cute::TmaDescriptor*>(a));
                cute::tma_descriptor_fence_acquire(reinterpret_cast<const cute::TmaDescriptor*>(b));
            }
        }
        const int bytes = (round_up<uint32_t>(tile.rows, box_rows) + Shape::kColumns) * kBlockK;
#pragma unroll 1
        for (const int end = k + tile.k_blocks * kBlockK; k < end; k += kBlockK, ring.advance(operands.stages)) {
            auto& stage = shared.tiles()[ring.stage];
            Barrier& full = shared.barriers[ring.stage].full;
            ring.wait_until_empty(shared.barriers);  // Covers the peer's readers too, when a load goes to both.
            full.arrive_expecting(bytes);
            b->load(stage.b[b_offset], full, k, tile.column + b_offset, tile.b_batch, operands.b_policy(), share_b);
#pragma unroll 1
            for (int row = share_a ? rank * box_rows : 0; row < tile.rows; row += box_rows << share_a)
                a->load(stage.a[row], full, k, tile.row + row, tile.a_batch, kEvictNormal, share_a);
        }
    }
    if (operands.late) allow_next_grid();

    // The peer's warps still arrive on this CTA's barriers, which must exist until they have.
    if (share_a || share_b) {
#pragma unroll 1
        for (int i = 0; i < operands.stages; ++i, ring.advance(operands.stages)) ring.wait_until_empty(shared.barriers);
    }
}

// Brings one scale for each of a tile's rows, block after block of K.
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
#pragma unroll 1
        for (int row = lane_index(); row < count_; row += 32) copy_async(to + row, from + row * scales_.row_stride);
        full.hold_for_async_copies();
        return 0;
    }

private:
    const Scales& scales_;
    const float* from_;
    int count_;
    bool bulk_, overhangs_;
};

// Brings the 128x128 scales that a tile spans. Each lane reads those of one block of K, 32 blocks at a time.
template <class Shape>
class BlockScaleStream {
    static constexpr int kSpan = ceil_div(128 - Shape::kRunColumns + Shape::kColumns, 128);

public:
    DG_DEVICE BlockScaleStream(const Operands& operands, const Tile& tile) : operands_(operands), tile_(tile) {}

    DG_DEVICE void fetch(int block) {
        if (block % 32 != 0) return;
        const int k_block = tile_.k_begin + min(block + lane_index(), tile_.k_blocks - 1);
#pragma unroll
        for (int i = 0; i < kSpan; ++i)
            held_[i] =
                *operands_.scale_b.at(tile_.b_batch, min(tile_.column + 128 * i, operands_.n - 1) / 128, k_block);
    }

    DG_DEVICE void write(float* runs, int block) const {
        if (lane_index() != block % 32) return;
        const int offset = Shape::kRunColumns == 128 ? 0 : tile_.column % 128;
#pragma unroll
        for (int run = 0; run < Shape::kRuns; ++run) {
            const int column = run * Shape::kRunColumns, early = column / 128, late = min(early + 1, kSpan - 1);
            runs[run] = column % 128 + offset < 128 ? held_[early] : held_[late];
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
    wait_for_previous_grid();
    RingCursor ring;
    for (uint32_t index = 0;; shared.queue.release_as_warp(index++)) {
        const Tile& tile = shared.queue.wait(index);
        if (tile.rows == Tile::kNoMore) break;

        RowScaleStream rows(operands.scale_a, tile.a_batch, tile.row, tile.rows, tile.k_begin, operands.m);
        RowScaleStream columns(operands.scale_b, tile.b_batch, tile.column,
                               min(operands.n - tile.column, Shape::kColumns), tile.k_begin, operands.n);
        BlockScaleStream<Shape> blocks(operands, tile);
        const int k_blocks = uniform(tile.k_blocks);
#pragma unroll 1
        for (int block = 0; block < k_blocks; ++block, ring.advance(operands.stages)) {
            auto& stage = shared.scales[ring.stage];
            Barrier& full = shared.barriers[ring.stage].full;
            if constexpr (!Config::kColumnScales) blocks.fetch(block);
            ring.wait_until_empty(shared.barriers);
            int bytes = rows.load(stage.rows, full, block == k_blocks - 1);
            if constexpr (Config::kColumnScales)
                bytes += columns.load(stage.runs, full, block == k_blocks - 1);
            else
                blocks.write(stage.runs, block);
            __syncwarp();  // Every lane's write and hold comes before the arrival, which may end the phase.
            if (cute::elect_one_sync()) full.arrive_expecting(bytes);
        }
    }
}

}  // namespace deep_gemm
