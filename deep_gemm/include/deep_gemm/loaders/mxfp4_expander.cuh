// A warpgroup that expands MXFP4 weights inside the standard kernel's stages, where the FP8 main loops then find E4M3.
#pragma once

#include <deep_gemm/mxfp4.cuh>
#include <deep_gemm/tiles/shared.cuh>

namespace deep_gemm {

// Each warp has a quarter of the tile's rows of `b`. Their codes arrive at the end of that quarter, and the warp
// expands them from the front, so it never overwrites what it has yet to read and needs no buffer.
template <class Config>
struct Mxfp4Expander {
    using Shape = typename Config::Shape;

    static constexpr int kWarps = 4, kRows = Shape::kColumns / kWarps, kUnits = kRows / 8;
    static constexpr int kCodesOffset = kRows * kBlockK - kUnits * sizeof(Mxfp4Unit);
    static_assert(kCodesOffset % 128 == 0 && kRows % 32 == 0);

    struct alignas(16) Shared {
        float scales[TileQueue::kDepth][Shape::kColumns];  // Of each queued tile's rows of `b`.
        Barrier expanded[Config::kMaxStages];
    };

    DG_DEVICE static void init(Shared& shared) {
#pragma unroll
        for (Barrier& barrier : shared.expanded) barrier.init(kWarps);
    }

    // What the math warps wait on, in place of the stage's `full`.
    DG_DEVICE static Barrier& ready(SharedStorage<Config>& shared, uint32_t stage) {
        return shared.expander.expanded[stage];
    }

    // The math warps call this after the last block of the tile with this index in the queue.
    DG_DEVICE static void finish(const Shared& shared, uint32_t index,
                                 typename Shape::Values (&totals)[Shape::kSteps]) {
        const float* const scales = shared.scales[index % TileQueue::kDepth] + fresh_lane_index() % 4 * 2;
#pragma unroll
        for (int i = 0; i < Shape::Values::kValues; ++i) {
#pragma unroll
            for (int step = 0; step < Shape::kSteps; ++step) {
                const float2 pair = *reinterpret_cast<const float2*>(scales + Shape::step_column(step) + i / 4 * 8);
                totals[step][i] = __fmul_rn(totals[step][i], i % 2 ? pair.y : pair.x);
            }
        }
    }

    DG_DEVICE static void run(const GemmParams<Config>& params, SharedStorage<Config>& shared, int warp) {
        wait_for_previous_grid();
        RingCursor ring;
        for (uint32_t index = 0;; shared.queue.release(index++)) {
            const Tile& tile = shared.queue.wait(index);
            if (tile.rows == Tile::kNoMore) break;
            fetch_scales(params, tile, shared.expander.scales[index % TileQueue::kDepth], warp);
#pragma unroll 1
            for (int blocks = uniform(tile.k_blocks); blocks > 0; --blocks, ring.advance(params.geometry.stages)) {
                ring.wait_until_full(shared.barriers);
                expand(shared.stages()[ring.stage].b[0][warp * kRows]);
                // Orders the stores before the wgmmas, and before the copy that refills the stage.
                fence_proxy_async();
                if (blocks == 1) ready(shared, ring.stage).hold_for_async_copies();
                __syncwarp();  // Every lane's stores and hold come before the arrival, which may end the phase.
                if (cute::elect_one_sync()) ready(shared, ring.stage).arrive();
            }
        }
    }

private:
    DG_DEVICE static void fetch_scales(const GemmParams<Config>& params, const Tile& tile, float* to, int warp) {
        const int n = params.geometry.n, first = warp * kRows + fresh_lane_index();
#pragma unroll
        for (int i = 0; i < kRows; i += 32) {
            const int row = min(b_row<Config::Epilogue::kGated>(tile.column + first + i, n), n - 1);
            if (tile.k_blocks > 0) copy_async(to + first + i, params.scales.b.at(tile.b_batch, row, 0));
        }
    }

    // A lane takes a whole group, under one table. The next unit is read ahead: the wgmmas keep shared memory busy.
    DG_DEVICE static void expand(uint8_t* rows) {
        const uint32_t lane = fresh_lane_index(), row = lane % 8, group = lane / 8;
        const Mxfp4Unit* const units = reinterpret_cast<const Mxfp4Unit*>(rows + kCodesOffset);
        const auto exponent = [&](int unit) {
            return reinterpret_cast<const uint8_t*>(units[unit].exponents + row)[group];
        };
        uint32_t to = cute::cast_smem_ptr_to_uint(rows) + row * kBlockK + (2 * group ^ row) * 16;
        asm("" : "+r"(to));  // Or every store would compute its address anew.
        uint4 next = units[0].codes[group][row];
        uint32_t next_exponent = exponent(0);
#pragma unroll
        for (int unit = 0; unit < kUnits; ++unit) {
            const uint4 codes = next;
            const Mxfp4Table table(next_exponent);
            if (unit + 1 < kUnits) next = units[unit + 1].codes[group][row], next_exponent = exponent(unit + 1);
            const uint2 x = table.expand(codes.x), y = table.expand(codes.y), z = table.expand(codes.z),
                        w = table.expand(codes.w);
            __syncwarp();  // Every lane has read what these stores replace.
            store(to + 8 * unit * kBlockK, {x.x, y.x, z.x, w.x});
            store((to ^ 16) + 8 * unit * kBlockK, {x.y, y.y, z.y, w.y});
        }
    }

    DG_DEVICE static void store(uint32_t to, uint4 x) {
        asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};" ::"r"(to), "r"(x.x), "r"(x.y), "r"(x.z), "r"(x.w)
                     : "memory");
    }
};

}  // namespace deep_gemm
