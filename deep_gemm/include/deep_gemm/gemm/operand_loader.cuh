// The warp that brings tiles of `a` and `b` into the wide kernel's stages.
#pragma once

#include <deep_gemm/gemm/wide_shape.cuh>

namespace deep_gemm {

// A lone warp waits out the latency of every instruction, and small tiles need a stage every 200 clocks. So the loop
// over K is straight code on uniform registers, with one copy for each way to share an operand. Each operation elects
// its own lane: a branch around them all would cost those registers.
template <class Config, class Params>
class OperandLoader {
    using Shape = WideShape<Config>;
    using Scheduler = typename Config::Scheduler;
    using Epilogue = typename Config::Epilogue;

    // The most boxes that make up an operand's part of a stage.
    static constexpr int kBoxesA = Scheduler::kRaggedRows ? 4 : Config::kTransposedA ? Shape::kRows / kSlabRows : 1;
    static constexpr int kBoxesB = Config::kTransposedB ? Shape::kColumns / kSlabRows : 1 + Epilogue::kGated;

    // Where one operand of a tile comes from.
    struct Source {
        const TensorMap* map;
        int box_rows, rows, batch;
        uint64_t policy;
    };

public:
    DG_DEVICE OperandLoader(const Params& params, WideShared<Config>& shared)
        : params_(params), operands_(params.operands), shared_(shared) {}

    // Takes the first tile, unless that depends on the layout.
    DG_DEVICE void run(Tile tile) {
        if constexpr (Scheduler::kReadsLayout) tile = shared_.queue.wait(0);
        for (uint32_t index = 0;; tile = shared_.queue.wait(++index)) {
            tile = tile.in_uniform_registers();
            if (tile.rows == Tile::kNoMore) break;
            if (!Epilogue::kSingleTile && params_.team.along_n > 1)
                load<true, false>(tile);
            else if (!Epilogue::kSingleTile && !Scheduler::kRaggedRows && params_.team.along_m > 1)
                load<false, true>(tile);
            else
                load<false, false>(tile);
            shared_.queue.release(index);
        }
        wait_for_previous_grid();
        allow_next_grid();

        // The peer's warps still arrive on this CTA's barriers, which must exist until they have.
        if (params_.team.sharers() == 1) return;
#pragma unroll 1
        for (int i = 0; i < operands_.stages; ++i, ring_.advance(operands_.stages))
            ring_.wait_until_empty(shared_.barriers);
    }

private:
    template <bool kShareA, bool kShareB>
    DG_DEVICE void load(const Tile& tile) {
        Source a{&operands_.a, params_.box_rows, tile.rows, tile.a_batch, kEvictNormal};
        Source b{&operands_.b, params_.box_columns, Shape::kColumns, tile.b_batch, operands_.b_policy()};
        int block = tile.k_begin;
        if (params_.tail_box_rows && tile.rows <= params_.tail_box_rows << kShareA)
            a.map = &params_.tail, a.box_rows = params_.tail_box_rows;
        if constexpr (Scheduler::kMapsPerGroup) {
            if (params_.scheduler.maps) {
                a.map = params_.scheduler.maps + 2 * tile.d_batch, b.map = a.map + 1, block = 0;
                // The descriptor cache may hold what an earlier call kept at these addresses.
                cute::tma_descriptor_fence_acquire(reinterpret_cast<const cute::TmaDescriptor*>(a.map));
                cute::tma_descriptor_fence_acquire(reinterpret_cast<const cute::TmaDescriptor*>(b.map));
            }
        }
        const bool loads_a = !holds_a(tile);
        const int bytes = (Shape::kColumns + (loads_a ? loaded_rows<kShareA>(a) : 0)) * Config::kRowBytes;
        wait_for_previous_grid();  // As late as can be, so that the first load follows at once.
        allow_next_grid();

#pragma unroll 1
        for (const int end = block + tile.k_blocks; block < end; ++block, ring_.advance(operands_.stages)) {
            auto& stage = shared_.tiles()[ring_.stage];
            Barrier& full = shared_.barriers[ring_.stage].full;
            ring_.wait_until_empty(shared_.barriers);  // Covers the peer's readers too, when a load goes to both.
            if (cute::elect_one_sync()) full.arrive_expecting(bytes);
            load_boxes<kBoxesB, Config::kTransposedB, kShareB>(
                b, stage.b, full, block, [&](int offset) { return b_row<Config>(tile.column, offset, operands_.n); });
            if (loads_a)
                load_boxes<kBoxesA, Config::kTransposedA, kShareA>(a, stage.a, full, block,
                                                                   [&](int offset) { return tile.row + offset; });
            if constexpr (Epilogue::kMayAdd) Epilogue::prefetch(params_.output, tile, end - 1 - block);
        }
    }

    // If the ring has a stage for each block of K, the last tile left its rows of `a` where this one would put them.
    DG_DEVICE bool holds_a(const Tile& tile) {
        const bool same = tile.row == last_row_ && tile.a_batch == last_batch_;
        last_row_ = tile.row, last_batch_ = tile.a_batch;
        return !Scheduler::kReadsLayout && same && tile.k_blocks == operands_.stages;
    }

    // By this CTA and its peer together.
    template <bool kShared>
    DG_DEVICE static int loaded_rows(const Source& a) {
        if constexpr (kBoxesA == 1 && !Config::kTransposedA) return a.box_rows << kShared;
        int rows = 0;
#pragma unroll
        for (int box = 0; box < kBoxesA; ++box) rows += box * a.box_rows < a.rows ? a.box_rows : 0;
        return rows;
    }

    // A pair that shares an operand takes its boxes in turn.
    template <int kBoxes, bool kTransposed, bool kShared, class Row>
    DG_DEVICE void load_boxes(const Source& from, uint8_t (*to)[Config::kRowBytes], Barrier& full, int block, Row row) {
#pragma unroll
        for (int box = 0; box < kBoxes; box += 1 + kShared) {
            const int offset = (box + kShared * rank_) * from.box_rows;
            // The maps count bytes along their first dimension, which is K unless the operand is transposed.
            const int x = kTransposed ? 2 * row(offset) : block * Config::kRowBytes;
            const int y = kTransposed ? block * 64 : row(offset);
            if (((kBoxes == 1 && !kTransposed) || offset < from.rows) && cute::elect_one_sync())
                from.map->template load<kShared>(to[offset], full, x, y, from.batch, from.policy);
        }
    }

    const Params& params_;
    const Operands& operands_;
    WideShared<Config>& shared_;
    const int rank_ = cute::block_rank_in_cluster();
    RingCursor ring_;
    int last_row_ = -1, last_batch_ = 0;
};

}  // namespace deep_gemm
