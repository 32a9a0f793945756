// The producer warp that brings the scales into the standard kernel's stages.
#pragma once

#include <deep_gemm/loaders/scale_loader.cuh>

namespace deep_gemm {

// Brings one scale for each of a tile's rows, block after block of K, from the multiple of four at or below the first.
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

    DG_DEVICE void skip(int blocks) { from_ += blocks * scales_.block_bytes; }

    // A whole warp calls this. Returns the bytes for which the barrier must still be told to wait.
    DG_DEVICE int load(float* to, Barrier& full, bool in_bulk) {
        const uint8_t* from = from_;
        from_ += scales_.block_bytes;
        if (in_bulk) {
            if (cute::elect_one_sync()) copy_bulk(to, from, bulk_bytes(), full);
            return bulk_bytes();
        }
        const uint32_t lane = fresh_lane_index();
        asm("" : "+l"(from));  // Or the bulk copy's address would leave the uniform registers too.
        from += lane * scales_.row_bytes;
        if (scales_.is_fp32()) {
#pragma unroll
            for (int row = 0; row < kMaxRows; row += 32, from += 32 * scales_.row_bytes)
                if (row + lane < count_) copy_async(to + row + lane, from);
            full.hold_for_async_copies();
        } else {  // No copy widens, so these pass through registers.
#pragma unroll 1
            for (int row = lane; row < count_; row += 32, from += 32 * scales_.row_bytes) to[row] = scales_.read(from);
        }
        return 0;
    }

private:
    const Scales& scales_;
    const uint8_t* from_;
    int count_, bulk_blocks_;
};

template <class Config>
struct StagedScales : NoScales {
    using Shape = typename Config::Shape;

    static constexpr int kWarps = 1, kArrivals = 1;

    struct Params {
        Scales a, b;
    };

    struct Shared {
        BlockScales<Config> stages[Config::kMaxStages][1];
    };

    DG_DEVICE static int first_row(const Tile& tile) { return Config::Scheduler::kRaggedRows ? tile.row % 4 : 0; }

    DG_DEVICE static void prefetch(const GemmParams<Config>& params, const Tile& tile) {
        if constexpr (!kColumnScales) GroupScaleStream<Config>(params.scales.b, params.geometry, tile).prefetch();
    }

    // The other half of `fill_empty_ring`: the scales of `b`, and the arrivals. The first wgmma waits for both halves,
    // and one warp would take 1000 clocks to work out all their addresses.
    DG_DEVICE static void help_start(const GemmParams<Config>& params, SharedStorage<Config>& shared,
                                     const Tile& tile) {
        if (!kFillsEmptyRing || tile.rows <= 0) return;
        GroupScaleStream<Config> groups(params.scales.b, params.geometry, tile);
        groups.fetch(0);
        const RowsOfA rows = rows_of(params, tile);
        if (const int stage = lane_index(); stage < min(params.geometry.stages, rows.bulk_blocks())) {
            groups.write(shared.scales.stages[stage][0].groups);
            shared.barriers[stage].full.arrive_expecting(rows.bulk_bytes());
        }
        __syncwarp();
    }

    DG_DEVICE static void run(const GemmParams<Config>& params, SharedStorage<Config>& shared, const Tile& first, int) {
        const Geometry& geometry = params.geometry;
        int filled = 0;
        if constexpr (kFillsEmptyRing) filled = fill_empty_ring(params, shared, first.in_uniform_registers());
        RingCursor ring = filled < geometry.stages ? RingCursor{uint32_t(filled), 0} : RingCursor{0, 1};
        uint32_t has_readers = 0;
        for (uint32_t index = 0;; shared.queue.release(index++), filled = 0) {
            const Tile& tile = shared.queue.wait(index);
            if (tile.rows == Tile::kNoMore) break;

            RowsOfA rows = rows_of(params, tile);
            rows.skip(filled);
            RowScaleStream<Shape::kColumns> columns(params.scales.b, tile, tile.b_batch, tile.column,
                                                    min(geometry.n - tile.column, Shape::kColumns), geometry.n);
            GroupScaleStream<Config> groups(params.scales.b, geometry, tile);
            int fetched = 0;
            const auto fill_stage = [&](int block, bool rows_in_bulk, bool columns_in_bulk) {
                auto& stage = shared.scales.stages[ring.stage][0];
                Barrier& full = shared.barriers[ring.stage].full;
                ring.wait_until_empty(shared.barriers);
                has_readers |= ring.phase;  // The first lap needs no fence, which would also wait for `fetch`.
                if (has_readers && (rows_in_bulk || columns_in_bulk)) fence_proxy_async();
                int bytes = rows.load(stage.rows, full, rows_in_bulk);
                if constexpr (kColumnScales)
                    bytes += columns.load(stage.groups, full, columns_in_bulk);
                else if (lane_index() == block - fetched)
                    groups.write(stage.groups);
                __syncwarp();  // Every lane's write and hold comes before the arrival, which may end the phase.
                if (cute::elect_one_sync()) full.arrive_expecting(bytes);
                ring.advance(geometry.stages);
            };

            const int k_blocks = uniform(tile.k_blocks), bulk_rows = uniform(rows.bulk_blocks());
            const int bulk_columns = kColumnScales ? uniform(columns.bulk_blocks()) : 0;
            if constexpr (kColumnScales) wait_for_previous_grid();
#pragma unroll 1
            for (int block = filled; block < k_blocks;) {
                const int end = kColumnScales ? k_blocks : min(block + 32, k_blocks);
                if constexpr (!kColumnScales) {
                    groups.fetch(fetched = block);
#pragma unroll 1  // The usual case has a short loop of its own, to keep up with small tiles.
                    for (; block < min(end, bulk_rows); ++block) fill_stage(block, true, false);
                }
#pragma unroll 1
                for (; block < end; ++block)
                    fill_stage(block, kColumnScales && block < bulk_rows, block < bulk_columns);
            }
        }
    }

private:
    static constexpr bool kColumnScales = Config::FormatB::kScaleRows == 1;
    static constexpr bool kFillsEmptyRing = !kColumnScales && !Config::Scheduler::kReadsLayout;

    using RowsOfA = RowScaleStream<Shape::kRows + (Config::Scheduler::kRaggedRows ? 3 : 0)>;

    DG_DEVICE static RowsOfA rows_of(const GemmParams<Config>& params, const Tile& tile) {
        return {params.scales.a, tile, tile.a_batch, tile.row, tile.rows, params.geometry.m};
    }

    // Asks for the scales of `a` in all the empty ring at once: a little later they would queue behind megabytes of
    // tiles. Returns the number of stages filled.
    DG_DEVICE static int fill_empty_ring(const GemmParams<Config>& params, SharedStorage<Config>& shared,
                                         const Tile& tile) {
        RowsOfA rows = rows_of(params, tile);
        const int stages = min(params.geometry.stages, rows.bulk_blocks());
        if (stages <= 0) return 0;
        wait_for_previous_grid();
#pragma unroll 1
        for (int stage = 0; stage < stages; ++stage)
            rows.load(shared.scales.stages[stage][0].rows, shared.barriers[stage].full, true);
        return stages;
    }
};

}  // namespace deep_gemm
