// FP8 in tiles of one step, with registers for a second product: each block is scaled and added while the next one's
// wgmma runs. ptxas lets no wgmma run on across the end of a loop, so a turn hands its last product over finished.
#pragma once

#include <deep_gemm/mainloops/promotion.cuh>
#include <deep_gemm/mainloops/stage_reader.cuh>

namespace deep_gemm {

template <class Config, int kUnroll, int kHeldColumns, int kRowSteps = Config::Shape::kRowSteps>
struct OverlappedLoop {
    using Shape = typename Config::Shape;
    using Short = OverlappedLoop;
    using Scales = Promotion<Config, kRowSteps, kHeldColumns>;

    static_assert(Shape::kSteps == 1 && !Scales::kReadsStageLate);

    struct Block {
        typename Shape::Values& product;
        Scales scales;
        uint32_t stage = 0;
    };

    LoopState<Config> state;

    template <class StorePrevious>
    DG_DEVICE void run(int k_blocks, StorePrevious store_previous) {
        Block held{state.partial};
        if (k_blocks > 0) start(held);
        store_previous(0, 1);
        state.totals[0] = {};
        cute::warpgroup_wait<0>();
        if (k_blocks == 0) return;
        release(held);
        multiply_rest<kUnroll>(k_blocks - 1, held);
    }

    template <int kBlocks>
    DG_DEVICE void multiply_rest(int k_blocks, Block& held) {
        static_assert(kBlocks % 2 == 0);
        typename Shape::Values second;
        Block other{second};
#pragma unroll 1
        for (; k_blocks >= kBlocks; k_blocks -= kBlocks) {
#pragma unroll
            for (int i = 0; i < kBlocks; ++i) {
                Block &next = i % 2 ? held : other, &previous = i % 2 ? other : held;
                start(next);
                if (i > 0) cute::warpgroup_wait<1>(), release(previous);
                promote(previous);
            }
            cute::warpgroup_wait<0>();
            release(held);
        }
        if constexpr (kBlocks > 2) {
            multiply_rest<2>(k_blocks, held);
        } else if (k_blocks > 0) {
            start(other);
            promote(held);
            cute::warpgroup_wait<0>();
            release(other);
            promote(other);
        } else {
            promote(held);
        }
    }

    // The scales come first, or ptxas would read them between two wgmmas and leave the tensor cores waiting.
    DG_DEVICE void start(Block& block) {
        block.stage = state.reader.acquire();
        block.scales.load(state.reader.scales(block.stage), state.scale_row);
        state.reader.start_product(block.stage, 0, block.product);
    }

    DG_DEVICE void release(Block& block) {
        block.product.fence_operand();
        state.reader.release(block.stage);
    }

    DG_DEVICE void promote(Block& block) { block.scales.template promote<false>(0, state.totals[0], block.product); }
};

}  // namespace deep_gemm
