// The producer warp that brings tiles of `b` into the stages by TMA, and those of `a` unless another loader does.
#pragma once

#include <deep_gemm/tiles/shared.cuh>

namespace deep_gemm {

// The start of each CTA's weights, which it pulls into L2 while the previous grid finishes.
// L2 is coherent, so that is safe whatever that grid still writes.
struct L2Prefetch {
    const uint8_t* b;
    int64_t row_stride, batch_stride;
    int row_bytes;
    int bytes;  // Of each row; perhaps none.

    // kThreads neighbours call this for a row.
    template <int kThreads>
    DG_DEVICE void prefetch(int batch, int row, int first_byte) const {
        const uint8_t* from = b + batch * batch_stride + row * row_stride;
        const int end = min(first_byte + bytes, row_bytes);
#pragma unroll 1
        for (int byte = first_byte + threadIdx.x % kThreads * 128; byte < end; byte += kThreads * 128)
            prefetch_to_l2(from + byte);
    }
};

// A lone warp waits out the latency of every instruction, and small tiles need a stage every 200 clocks. So the loop
// over K is straight code on uniform registers, with one copy for each way to multicast. Each operation elects its own
// lane: a branch around them all would cost those registers.
template <class Config>
class TmaLoader {
    using Shape = typename Config::Shape;
    using Scheduler = typename Config::Scheduler;
    using Epilogue = typename Config::Epilogue;
    using A = typename Config::FormatA;
    using B = typename Config::FormatB;

    static constexpr int kBlocks = Shape::kStageBlocks;
    static constexpr int kBoxBlocks = kBlocks > 1 ? kBlockK / A::kRowBytes : 1;  // Side by side in a box's rows.
    static constexpr bool kLoadsA = !Config::ScaleLoader::kLoadsRows;
    static constexpr bool kMayMulticast = !Shape::kSwapAB && !Config::kOneTile && !Epilogue::kSplitK;
    // Packed weights lie in units of eight rows, and an expander wants those of each of its warps in a box of their
    // own.
    static constexpr int kUnitRows = B::kPacked ? 8 : 1,
                         kPackedBoxes = Config::Expander::kWarps ? Config::Expander::kWarps : 1;
    // The most boxes that make up an operand's part of a stage.
    static constexpr int kBoxesA = Scheduler::kRaggedRows ? 4 : A::kTransposed ? Shape::kRows / kWgmmaM : 1;
    static constexpr int kBoxesB = B::kTransposed ? Shape::kColumns / kWgmmaM : 1;

    // Where one operand of a tile comes from.
    struct Source {
        const TensorMap* map;
        int first_row, box_rows, rows, batch;
        uint64_t policy;
    };

public:
    struct Params {
        TensorMap a, b;
        TensorMap tail;  // `a` in shorter boxes, for the last rows: TMA is slow to fill in those beyond a tensor.
        L2Prefetch l2_prefetch;
        const TensorMap* group_maps;  // Null, or a pair for each K-group, which an earlier grid of this call wrote.
        int box_rows, box_columns;    // Rows in one load of `a` and of `b`.
        int tail_box_rows;            // Zero if there is no `tail`.
        int stream_b;                 // Nonzero if `b` is read only once, so that L2 may drop it first.

        DG_DEVICE void prefetch_descriptors() const {
            b.prefetch_descriptor();
            if (kLoadsA) a.prefetch_descriptor();
        }
    };

    struct alignas(1024) Stage {
        uint8_t a[kBlocks][Shape::kRows][A::kRowBytes],
            b[kBlocks][Shape::kColumns][Config::Expander::kWarps ? kBlockK : B::kRowBytes];
    };

    // The math warps call this. The tile comes by value: reading it in the loop would cost them their uniform
    // registers.
    DG_DEVICE static void prefetch_weights(const GemmParams<Config>& params, Tile tile) {
        const int end = min(tile.column + Shape::kColumns, round_up(params.geometry.n, kUnitRows));
#pragma unroll 1
        for (int first = 0; first < Shape::kColumns; first += Shape::kMathWarps * 16) {
            const int column = tile.column + first + threadIdx.x / 2;
            if (column >= end) break;
            params.loader.l2_prefetch.template prefetch<2 * kUnitRows>(
                tile.b_batch, b_row<Epilogue::kGated>(column, params.geometry.n) / kUnitRows,
                tile.k_begin * kUnitRows * B::kRowBytes);
        }
    }

    DG_DEVICE TmaLoader(const GemmParams<Config>& params, SharedStorage<Config>& shared)
        : params_(params), shared_(shared) {}

    DG_DEVICE void load(const Tile& tile) {
        if (kMayMulticast && kLoadsA && params_.geometry.cluster.n > 1)
            load<true, false>(tile);
        else if (kMayMulticast && !Scheduler::kRaggedRows && !B::kPacked && params_.geometry.cluster.m > 1)
            load<false, true>(tile);
        else
            load<false, false>(tile);
    }

    DG_DEVICE void finish() {
        wait_for_previous_grid();
        allow_next_grid();
        wait_for_async_copies();  // The sink must outlive them.
        // The peer's warps still arrive on this CTA's barriers, which must exist until they have.
        const int stages = kMayMulticast && params_.geometry.cluster.multicast_size() > 1 ? params_.geometry.stages : 0;
#pragma unroll 1
        for (int i = 0; i < stages; ++i, ring_.advance(stages)) ring_.wait_until_empty(shared_.barriers);
    }

private:
    template <bool kMulticastA, bool kMulticastB>
    DG_DEVICE void load(const Tile& tile) {
        const Params& own = params_.loader;
        const uint64_t policy = own.stream_b ? kEvictFirst : kEvictNormal;
        Source a{&own.a, tile.row, own.box_rows, tile.rows, tile.a_batch, kEvictNormal};
        Source b{&own.b, tile.column, own.box_columns, Shape::kColumns, tile.b_batch, policy};
        int block = tile.k_begin;
        if (!Shape::kSwapAB && own.tail_box_rows && tile.rows <= own.tail_box_rows << kMulticastA)
            a.map = &own.tail, a.box_rows = own.tail_box_rows;
        if (Scheduler::kGroupsAlongK && own.group_maps) {
            a.map = own.group_maps + 2 * tile.d_batch, b.map = a.map + 1, block = 0;
            // The descriptor cache may hold what an earlier call kept at these addresses.
            cute::tma_descriptor_fence_acquire(reinterpret_cast<const cute::TmaDescriptor*>(a.map));
            cute::tma_descriptor_fence_acquire(reinterpret_cast<const cute::TmaDescriptor*>(b.map));
        }
        const bool loads_a = kLoadsA && !holds_a(tile);
        const int bytes =
            kBlocks * (Shape::kColumns * B::kRowBytes + (loads_a ? loaded_rows<kMulticastA>(a) * A::kRowBytes : 0));
        // As late as can be, so that the first load follows at once.
        if constexpr (kLoadsA)
            wait_for_previous_grid(), allow_next_grid();
        else
            params_.geometry.wait_for_weights();

#pragma unroll 1
        for (const int end = block + tile.k_blocks; block < end; block += kBlocks) {
            Stage& stage = shared_.stages()[ring_.stage];
            Barrier& full = shared_.barriers[ring_.stage].full;
            ring_.wait_until_empty(shared_.barriers);  // Covers the peer's consumers too, when a load goes to both.
            if (cute::elect_one_sync()) full.arrive_expecting(bytes);
            if constexpr (B::kPacked) {
                load_packed(b, stage, full, block);
            } else {
#pragma unroll
                for (int i = 0; i < kBlocks; i += kBoxBlocks)
                    load_boxes<B, kBoxesB, kMulticastB, Epilogue::kGated>(b, stage.b[i], full, block + i);
            }
#pragma unroll
            for (int i = 0; i < kBlocks; i += kBoxBlocks)
                if (loads_a) load_boxes<A, kBoxesA, kMulticastA, false>(a, stage.a[i], full, block + i);
            Scheduler::on_load(shared_.scheduler, tile, end - 1 - block);
            Epilogue::on_load(params_.epilogue, tile, end - 1 - block);
            ring_.advance(params_.geometry.stages);
        }
        Epilogue::prefetch(params_.epilogue, tile, shared_.sink);
    }

    // If the ring has a stage for each block of K, the last tile left its rows of `a` where this one would put them.
    DG_DEVICE bool holds_a(const Tile& tile) {
        const bool same = tile.row == last_row_ && tile.a_batch == last_batch_;
        last_row_ = tile.row, last_batch_ = tile.a_batch;
        return !Config::kOneTile && !Scheduler::kReadsLayout && same && tile.k_blocks == params_.geometry.stages;
    }

    // By this CTA and its peer together.
    template <bool kMulticast>
    DG_DEVICE static int loaded_rows(const Source& a) {
        if constexpr (kBoxesA == 1 && !A::kTransposed) return a.box_rows << kMulticast;
        int rows = 0;
#pragma unroll
        for (int box = 0; box < kBoxesA; ++box) rows += box * a.box_rows < a.rows ? a.box_rows : 0;
        return rows;
    }

    // A multicast pair takes the boxes in turn. The maps count bytes along their first dimension.
    template <class Format, int kBoxes, bool kMulticast, bool kGated>
    DG_DEVICE void load_boxes(const Source& from, uint8_t (*to)[Format::kRowBytes], Barrier& full, int block) {
        constexpr bool kTransposed = Format::kTransposed;
#pragma unroll
        for (int box = 0; box < kBoxes; box += 1 + kMulticast) {
            const int offset = (box + kMulticast * rank_) * from.box_rows, row = from.first_row + offset;
            const int x = kTransposed ? 2 * row : block * Format::kRowBytes;
            const int y = kTransposed ? block * Format::kBlockK : kGated ? uint32_t(row) / (2 * kGateRun) : row;
            if (((kBoxes == 1 && !kTransposed) || offset < from.rows) && cute::elect_one_sync()) {
                if constexpr (kGated)
                    from.map->template load_5d<kMulticast>(to[offset], full, x, 0, y, from.batch, from.policy);
                else
                    from.map->template load<kMulticast>(to[offset], full, x, y, from.batch, from.policy);
            }
        }
    }

    // The map's dimensions are a unit's words, two units for each 16 columns, those pairs, blocks of K and matrices.
    DG_DEVICE void load_packed(const Source& from, Stage& stage, Barrier& full, int block) {
        constexpr int kRows = Shape::kColumns / kPackedBoxes, kOffset = kRows * (sizeof(stage.b[0][0]) - B::kRowBytes);
#pragma unroll
        for (int row = 0; row < Shape::kColumns; row += kRows)
            if (cute::elect_one_sync())
                from.map->load_5d(reinterpret_cast<uint8_t*>(stage.b[0] + row) + kOffset, full, 0,
                                  uint32_t(from.first_row + row) / 16, block, from.batch, from.policy);
    }

    const GemmParams<Config>& params_;
    SharedStorage<Config>& shared_;
    const int rank_ = cute::block_rank_in_cluster();
    RingCursor ring_;
    int last_row_ = -1, last_batch_ = 0;
};

}  // namespace deep_gemm
