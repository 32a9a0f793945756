// Expands MXFP4 weights inside the standard kernel's stages, where the FP8 main loop then finds E4M3.
#pragma once

#include <deep_gemm/mxfp4.cuh>
#include <deep_gemm/tiles/shared.cuh>

namespace deep_gemm {

// The math warps expand the next stage while they wait for the wgmmas of this one. Each has a slice of the tile's rows
// of `b`. Their codes arrive at the end of that slice, and the warp expands them from the front, so it never overwrites
// what it has yet to read and needs no buffer.
template <class Config>
class Mxfp4Expander {
    using Shape = typename Config::Shape;

    static constexpr int kRows = Shape::kColumns / Shape::kMathWarps, kUnits = kRows / 8;
    static_assert(kRows % 16 == 0);

public:
    static constexpr int kSlices = Shape::kMathWarps;
    static constexpr int kCodesOffset = (kRows * kBlockK - kUnits * sizeof(Mxfp4Unit)) / 128 * 128;

    struct alignas(16) Shared {
        float scales[Shape::kMathWarps][Shape::kColumns];  // Of the tile's rows of `b`. Each warp has its own copy.
        Barrier expanded[Config::kMaxStages];
    };

    DG_DEVICE static void init(Shared& shared) {
#pragma unroll
        for (Barrier& barrier : shared.expanded) barrier.init(kSlices);
    }

    DG_DEVICE Mxfp4Expander(const GemmParams<Config>& params, SharedStorage<Config>& shared, int warp)
        : params_(params), shared_(shared), warp_(warp) {}

    DG_DEVICE Barrier& ready(uint32_t stage) const { return shared_.expander.expanded[stage]; }

    // It looks into the queue by itself, since the stage may be the next tile's.
    DG_DEVICE void prepare(const RingCursor& next, int part, int parts) {
        if (part == 0 && blocks_left_ == 0) {
            const Tile& tile = shared_.queue.wait(tiles_++);
            blocks_left_ = uniform(tile.rows == Tile::kNoMore ? 0 : tile.k_blocks);
        }
        if (blocks_left_ == 0) return;
        if (part == 0) next.wait_until_full(shared_.barriers);
        expand(shared_.stages()[next.stage].b[0][warp_ * kRows], part * kUnits / parts, kUnits / parts);
        if (part < parts - 1) return;
        fence_proxy_async();  // Orders the stores before the wgmmas, and before the copy that refills the stage.
        __syncwarp();
        if (cute::elect_one_sync()) ready(next.stage).arrive();
        --blocks_left_;
    }

    // The rows' scales travel while the tile is multiplied.
    DG_DEVICE void begin(const Tile& tile) const {
        const int n = params_.geometry.n, lane = fresh_lane_index();
        __syncwarp();  // Every lane has read the last tile's.
#pragma unroll
        for (int i = 0; i < Shape::kColumns; i += 32) {
            const int row = min(b_row<Config::Epilogue::kGated>(tile.column + i + lane, n), n - 1);
            copy_async(shared_.expander.scales[warp_] + i + lane, params_.scales.b.at(tile.b_batch, row, 0));
        }
    }

    DG_DEVICE void finish(typename Shape::Values (&totals)[Shape::kSteps]) const {
        asm volatile("cp.async.wait_all;" ::: "memory");
        __syncwarp();
        const float* const scales = shared_.expander.scales[warp_] + fresh_lane_index() % 4 * 2;
#pragma unroll
        for (int i = 0; i < Shape::Values::kValues; ++i) {
#pragma unroll
            for (int step = 0; step < Shape::kSteps; ++step) {
                const float2 pair = *reinterpret_cast<const float2*>(scales + Shape::step_column(step) + i / 4 * 8);
                totals[step][i] = __fmul_rn(totals[step][i], i % 2 ? pair.y : pair.x);
            }
        }
    }

private:
    // The next unit is read ahead: the wgmmas keep shared memory busy.
    DG_DEVICE static void expand(uint8_t* rows, int first, int count) {
        const uint32_t lane = fresh_lane_index();
        const uint32_t to = cute::cast_smem_ptr_to_uint(rows) + lane % 8 * kBlockK + (lane / 8 ^ lane % 8) * 16;
        const Mxfp4Unit* const units = reinterpret_cast<const Mxfp4Unit*>(rows + kCodesOffset);
        Mxfp4Codes next(units[first], lane);
#pragma unroll
        for (int unit = first; unit < first + count; ++unit) {
            const Mxfp4Codes codes = next;
            if (unit + 1 < first + count) next = Mxfp4Codes(units[unit + 1], lane);
            __syncwarp();  // Every lane has read what these stores replace.
#pragma unroll
            for (int step = 0; step < 4; step += 2) {
                const uint2 left = codes.expand(step), right = codes.expand(step + 1);
                asm volatile("stmatrix.sync.aligned.x4.m8n8.shared.b16 [%0], {%1, %2, %3, %4};"
                             :
                             : "r"((to ^ 32 * step) + 8 * unit * kBlockK), "r"(left.x), "r"(left.y), "r"(right.x),
                               "r"(right.y)
                             : "memory");
            }
        }
    }

    const GemmParams<Config>& params_;
    SharedStorage<Config>& shared_;
    const int warp_;
    uint32_t tiles_ = 0;   // That it has seen.
    int blocks_left_ = 0;  // In the last of those.
};

}  // namespace deep_gemm
