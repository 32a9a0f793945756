// The thread that brings tiles of `a` and `b` into the wide kernel's stages.
#pragma once

#include <deep_gemm/gemm/wide_shape.cuh>

namespace deep_gemm {

template <class Config, class Params>
class OperandLoader {
    using Shape = WideShape<Config>;
    using Scheduler = typename Config::Scheduler;

public:
    DG_DEVICE OperandLoader(const Params& params, WideShared<Config>& shared)
        : params_(params),
          operands_(params.operands),
          shared_(shared),
          share_a_(params.team.along_n > 1),
          share_b_(params.team.along_m > 1) {}

    DG_DEVICE void run() {
        if constexpr (!Scheduler::kReadsLayout) prefetch(shared_.queue.wait(0));
        for (uint32_t index = 0;; ++index) {
            const Tile tile = shared_.queue.wait(index);
            shared_.queue.release(index);
            if (tile.rows == Tile::kNoMore) break;
            load(tile);
        }
        wait_for_previous_grid();  // Even with no tile, or the next grid could overtake the one before this.

        // The peer's warps still arrive on this CTA's barriers, which must exist until they have.
        if (!share_a_ && !share_b_) return;
#pragma unroll 1
        for (int i = 0; i < operands_.stages; ++i, ring_.advance(operands_.stages))
            ring_.wait_until_empty(shared_.barriers);
    }

private:
    // The tensor maps count bytes along their first dimension, which is K unless the operand is transposed.
    template <bool kTransposed>
    DG_DEVICE static int2 corner(int row, int k_block) {
        return kTransposed ? int2{2 * row, k_block * 64} : int2{k_block * Config::kRowBytes, row};
    }

    // A pair that shares an operand takes its boxes in turn.
    template <class Visit>
    DG_DEVICE static void for_each_box(int rows, int box_rows, bool shared, Visit visit) {
#pragma unroll 1
        for (int row = shared ? cute::block_rank_in_cluster() * box_rows : 0; row < rows; row += box_rows << shared)
            visit(row);
    }

    template <class Visit>
    DG_DEVICE void for_each_box_of_b(const Tile& tile, int k_block, Visit visit) const {
        for_each_box(Shape::kColumns, params_.box_columns, share_b_, [&](int offset) {
            visit(offset, corner<Config::kTransposedB>(b_row<Config>(tile.column, offset, operands_.n), k_block));
        });
    }

    DG_DEVICE void prefetch(const Tile& tile) const {
        const int blocks = tile.rows > 0 ? min(tile.k_blocks, operands_.prefetch_blocks) : 0;
#pragma unroll 1
        for (int block = tile.k_begin; block < tile.k_begin + blocks; ++block)
            for_each_box_of_b(tile, block, [&](int, int2 at) { operands_.b.prefetch(at.x, at.y, tile.b_batch); });
    }

    DG_DEVICE void load(const Tile& tile) {
        const TensorMap *a = &operands_.a, *b = &operands_.b;
        int block = tile.k_begin;
        if constexpr (Scheduler::kMapsPerGroup) {
            if (params_.scheduler.maps) {
                a = params_.scheduler.maps + 2 * tile.d_batch, b = a + 1, block = 0;
                // The descriptor cache may hold what an earlier call kept at these addresses.
                cute::tma_descriptor_fence_acquire(reinterpret_cast<const cute::TmaDescriptor*>(a));
                cute::tma_descriptor_fence_acquire(reinterpret_cast<const cute::TmaDescriptor*>(b));
            }
        }
        const int bytes = (round_up<uint32_t>(tile.rows, params_.box_rows) + Shape::kColumns) * Config::kRowBytes;
        wait_for_previous_grid();  // As late as can be, so that the first load follows at once.
        allow_next_grid();
#pragma unroll 1
        for (const int end = block + tile.k_blocks; block < end; ++block, ring_.advance(operands_.stages)) {
            auto& stage = shared_.tiles()[ring_.stage];
            Barrier& full = shared_.barriers[ring_.stage].full;
            ring_.wait_until_empty(shared_.barriers);  // Covers the peer's readers too, when a load goes to both.
            full.arrive_expecting(bytes);
            for_each_box_of_b(tile, block, [&](int offset, int2 at) {
                b->load(stage.b[offset], full, at.x, at.y, tile.b_batch, operands_.b_policy(), share_b_);
            });
            for_each_box(tile.rows, params_.box_rows, share_a_, [&](int offset) {
                const int2 at = corner<Config::kTransposedA>(tile.row + offset, block);
                a->load(stage.a[offset], full, at.x, at.y, tile.a_batch, kEvictNormal, share_a_);
            });
        }
    }

    const Params& params_;
    const Operands& operands_;
    WideShared<Config>& shared_;
    const bool share_a_, share_b_;
    RingCursor ring_;
};

}  // namespace deep_gemm
