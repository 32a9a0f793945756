// The warp that brings tiles of `a` and `b` into the wide kernel's stages.
#pragma once

#include <deep_gemm/gemm/wide_shape.cuh>

namespace deep_gemm {

// A lone warp waits out the latency of every instruction, and small tiles need a stage every 200 clocks. So the loop
// over K is straight code on uniform registers, with one copy for each way to share an operand.
template <class Config, class Params>
class OperandLoader {
    using Shape = WideShape<Config>;
    using Scheduler = typename Config::Scheduler;
    using Epilogue = typename Config::Epilogue;

    // The most loads that a CTA makes of an operand for one stage. If `kAlways`, it makes them all.
    template <int kCount_, bool kAlways_>
    struct Boxes {
        static constexpr int kCount = kCount_;
        static constexpr bool kAlways = kAlways_;
    };
    static constexpr int kBoxesA = Config::kTransposedA ? Shape::kRows / kSlabRows : 1;
    static constexpr int kBoxesB = Config::kTransposedB ? Shape::kColumns / kSlabRows : 1 + Epilogue::kGated;
    using BoxesA = cute::conditional_t<Scheduler::kRaggedRows, Boxes<4, false>, Boxes<kBoxesA, !Config::kTransposedA>>;
    using BoxesB = Boxes<kBoxesB, !Config::kTransposedB>;

public:
    DG_DEVICE OperandLoader(const Params& params, WideShared<Config>& shared)
        : params_(params), operands_(params.operands), shared_(shared) {}

    DG_DEVICE void run() {
        const Teamwork& team = params_.team;
        for (uint32_t index = 0;; ++index) {
            const Tile tile = shared_.queue.wait(index).in_uniform_registers();
            shared_.queue.release(index);
            if (tile.rows == Tile::kNoMore) break;
            if (!Epilogue::kSingleTile && team.along_n > 1)
                load<true, false>(tile);
            else if (!Epilogue::kSingleTile && !Scheduler::kRaggedRows && team.along_m > 1)
                load<false, true>(tile);
            else
                load<false, false>(tile);
        }
        wait_for_previous_grid();
        allow_next_grid();

        // The peer's warps still arrive on this CTA's barriers, which must exist until they have.
        if (team.sharers() == 1) return;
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
    template <class Boxes, bool kShared, class Visit>
    DG_DEVICE static void for_each_box(int rows, int box_rows, int rank, Visit visit) {
#pragma unroll
        for (int box = 0; box < Boxes::kCount; box += 1 + kShared) {
            const int row = (box + kShared * rank) * box_rows;
            if (Boxes::kAlways || row < rows) visit(row);
        }
    }

    template <bool kShareA, bool kShareB>
    DG_DEVICE void load(const Tile& tile) {
        const TensorMap *a = &operands_.a, *b = &operands_.b;
        int block = tile.k_begin, box_rows = params_.box_rows;
        if (params_.tail_box_rows && tile.rows <= params_.tail_box_rows << kShareA)
            a = &params_.tail, box_rows = params_.tail_box_rows;
        if constexpr (Scheduler::kMapsPerGroup) {
            if (params_.scheduler.maps) {
                a = params_.scheduler.maps + 2 * tile.d_batch, b = a + 1, block = 0;
                // The descriptor cache may hold what an earlier call kept at these addresses.
                cute::tma_descriptor_fence_acquire(reinterpret_cast<const cute::TmaDescriptor*>(a));
                cute::tma_descriptor_fence_acquire(reinterpret_cast<const cute::TmaDescriptor*>(b));
            }
        }
        int bytes = Shape::kColumns * Config::kRowBytes;
        for (int rank = 0; rank <= kShareA; ++rank)
            for_each_box<BoxesA, kShareA>(tile.rows, box_rows, rank,
                                          [&](int) { bytes += box_rows * Config::kRowBytes; });
        wait_for_previous_grid();  // As late as can be, so that the first load follows at once.
        allow_next_grid();

        RingCursor after{};  // Zeros in every lane but the one that loads.
        if (cute::elect_one_sync()) {
            RingCursor ring = ring_;
#pragma unroll 1
            for (const int end = block + tile.k_blocks; block < end; ++block, ring.advance(operands_.stages)) {
                auto& stage = shared_.tiles()[ring.stage];
                Barrier& full = shared_.barriers[ring.stage].full;
                ring.wait_until_empty(shared_.barriers);  // Covers the peer's readers too, when a load goes to both.
                full.arrive_expecting(bytes);
                for_each_box<BoxesB, kShareB>(Shape::kColumns, params_.box_columns, rank_, [&](int offset) {
                    const int2 at =
                        corner<Config::kTransposedB>(b_row<Config>(tile.column, offset, operands_.n), block);
                    b->load<kShareB>(stage.b[offset], full, at.x, at.y, tile.b_batch, operands_.b_policy());
                });
                for_each_box<BoxesA, kShareA>(tile.rows, box_rows, rank_, [&](int offset) {
                    const int2 at = corner<Config::kTransposedA>(tile.row + offset, block);
                    a->load<kShareA>(stage.a[offset], full, at.x, at.y, tile.a_batch, kEvictNormal);
                });
                if constexpr (Epilogue::kMayAdd) Epilogue::prefetch(params_.output, tile, end - 1 - block);
            }
            after = ring;
        }
        ring_ = {__reduce_or_sync(kAllLanes, after.stage), __reduce_or_sync(kAllLanes, after.phase)};
    }

    const Params& params_;
    const Operands& operands_;
    WideShared<Config>& shared_;
    const int rank_ = cute::block_rank_in_cluster();
    RingCursor ring_;
};

}  // namespace deep_gemm
