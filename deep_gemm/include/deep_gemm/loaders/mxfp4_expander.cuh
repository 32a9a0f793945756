// A warpgroup that expands MXFP4 weights inside the standard kernel's stages, where the FP8 main loops then find E4M3.
#pragma once

#include <deep_gemm/mxfp4.cuh>
#include <deep_gemm/tiles/shared.cuh>

namespace deep_gemm {

// Each warp has a quarter of the tile's rows of `b`. Their codes arrive at the end of that quarter, and the warp
// expands them from the front, so it never overwrites what it has yet to read and needs no buffer.
template <class Config>
struct Mxfp4Expander {
    static constexpr int kWarps = 4, kRows = Config::Shape::kColumns / kWarps;
    static constexpr int kCodesOffset = kRows * kBlockK - kRows / 8 * sizeof(Mxfp4Unit);
    static_assert(kCodesOffset % 128 == 0 && kRows <= 64);

    struct Shared {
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

    DG_DEVICE static void run(const Geometry& geometry, SharedStorage<Config>& shared, int warp) {
        RingCursor ring;
        for (uint32_t index = 0;; shared.queue.release(index++)) {
            const Tile& tile = shared.queue.wait(index);
            if (tile.rows == Tile::kNoMore) break;
#pragma unroll 1
            for (int blocks = uniform(tile.k_blocks); blocks > 0; --blocks, ring.advance(geometry.stages)) {
                ring.wait_until_full(shared.barriers);
                expand(shared.stages()[ring.stage].b[0][warp * kRows]);
                fence_proxy_async();  // Orders the stores before the wgmmas, and before the copy that refills the
                                      // stage.
                __syncwarp();
                if (cute::elect_one_sync()) ready(shared, ring.stage).arrive();
            }
        }
    }

private:
    DG_DEVICE static void expand(uint8_t* rows) {
        const uint32_t lane = fresh_lane_index(), swizzle = lane / 16 ^ lane % 8;
        const Mxfp4Unit* const units = reinterpret_cast<const Mxfp4Unit*>(rows + kCodesOffset);
#pragma unroll 1
        for (int row = 0; row < kRows; row += kWarpRows) {
            const Mxfp4Codes codes(units + row / 8, lane);
            __syncwarp();  // Every lane has read what these stores replace.
#pragma unroll
            for (int step = 0; step < 4; ++step) {
                uint32_t words[4];
                codes.expand(step, words);
                auto* to =
                    reinterpret_cast<cute::uint128_t*>(rows + (row + lane % 16) * kBlockK) + (swizzle ^ 2 * step);
                cute::SM90_U32x4_STSM_N::copy(words[0], words[1], words[2], words[3], *to);
            }
        }
    }
};

}  // namespace deep_gemm
