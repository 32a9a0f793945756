// FP8: each block of K is multiplied on its own, then scaled and added while other warpgroups multiply.
#pragma once

#include <deep_gemm/mainloops/promotion.cuh>
#include <deep_gemm/mainloops/stage_reader.cuh>

namespace deep_gemm {

// A turn of the loop takes kUnroll blocks.
template <class Config, int kUnroll, int kHeldColumns, int kRowSteps = Config::Shape::kRowSteps>
struct PromotingLoop {
    using Shape = typename Config::Shape;
    using Short = PromotingLoop<Config, kUnroll, kHeldColumns, 1>;
    using Values = typename Shape::Values;

    static constexpr int kSteps = kRowSteps * Shape::kColumnSteps;
    // Fewer than three warpgroups have no time to wait for a stage between two wgmmas. They do so under one, if their
    // registers hold the scales of two blocks.
    static constexpr bool kLooksAhead = Shape::kWarpgroups < 3 && Config::FormatB::kScaleRows > 1;

    struct Block {
        Promotion<Config, kRowSteps, kHeldColumns> scales;
        uint32_t stage;
    };

    LoopState<Config> state;

    template <class StorePrevious>
    DG_DEVICE void run(int k_blocks, StorePrevious store_previous) {
        Block block = acquire(k_blocks > 0);
        // The previous tile leaves in the shadow of this one's first wgmmas.
        multiply<true>(block, k_blocks > 0, k_blocks > 1,
                       [&](int step) { store_previous(step, step == kSteps - 1 ? Shape::kSteps : step + 1); });
        multiply_rest<kUnroll>(k_blocks - 1, block);
    }

    template <int kBlocks>
    DG_DEVICE void multiply_rest(int k_blocks, Block& block) {
#pragma unroll 1
        for (; k_blocks >= kBlocks; k_blocks -= kBlocks) {
#pragma unroll
            for (int i = 1; i <= kBlocks; ++i) {
                if (!kLooksAhead) block = acquire(true);
                multiply<false>(block, true, i < kBlocks || k_blocks > kBlocks, [](int) {});
            }
        }
        if constexpr (kBlocks > 1) multiply_rest<kBlocks / 2>(k_blocks, block);
    }

    // When looking ahead, this replaces `block` with the next.
    template <bool kFirst, class Meanwhile>
    DG_DEVICE void multiply(Block& block, bool live, bool has_next, Meanwhile meanwhile) {
        const Block own = block;
        constexpr bool kReleasesLate = decltype(own.scales)::kReadsStageLate;
#pragma unroll
        for (int step = 0; step < kSteps; ++step) {
            const bool last = step == kSteps - 1;
            if (live) state.reader.start_product(own.stage, step, state.partial);
            meanwhile(step);
            if (kLooksAhead && last) block = acquire(has_next);
            cute::warpgroup_wait<0>();
            state.partial.fence_operand();
            if (live && last && !kReleasesLate) state.reader.release(own.stage);
            own.scales.template promote<kFirst>(step, state.totals[step], state.partial);
            if (live && last && kReleasesLate) state.reader.release(own.stage);
        }
    }

    // A block that is not live reads whatever scales lie in the first stage: a branch would cost registers.
    DG_DEVICE Block acquire(bool live) {
        Block block;
        block.stage = live ? state.reader.acquire() : 0;
        block.scales.load(state.reader.scales(block.stage), state.scale_row);
        return block;
    }
};

}  // namespace deep_gemm
