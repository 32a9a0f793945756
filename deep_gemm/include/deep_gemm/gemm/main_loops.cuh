// The ways to walk a tile's K. Each fills the first `kRowSteps` slabs of `totals`, and calls `vacate(begin, end)`
// before it overwrites those steps, so that the previous tile can leave. With no blocks of K it does only that, and
// leaves any values behind: a second copy of the epilogue would cost more to fetch than it saves.
#pragma once

#include <deep_gemm/gemm/promotion.cuh>
#include <deep_gemm/gemm/stage_reader.cuh>

namespace deep_gemm {

// FP8: each block of K is multiplied on its own, then scaled and added while other warpgroups multiply.
template <class Config, int kRowSteps>
struct ScaledLoop {
    using Shape = WideShape<Config>;
    using Values = typename Shape::Values;

    static constexpr int kSteps = kRowSteps * Shape::kColumnSteps;
    // Fewer than three warpgroups have no time to wait for a stage between two MMAs. They do so under one, if their
    // registers hold the scales of two blocks.
    static constexpr bool kLooksAhead = Shape::kWarpgroups < 3 && Config::kScaleColumns > 1;

    struct Block {
        Promotion<Config, kRowSteps> scales;
        uint32_t stage;
    };

    StageReader<Config>& reader;
    Values (&totals)[Shape::kSteps];
    Values& partial;
    int scale_row;

    template <class Vacate>
    DG_DEVICE void run(int k_blocks, Vacate vacate) {
        Block block = acquire(k_blocks > 0);
        // The previous tile leaves in the shadow of this one's first MMAs.
        multiply<true>(block, k_blocks > 0, k_blocks > 1,
                       [&](int step) { vacate(step, step == kSteps - 1 ? Shape::kSteps : step + 1); });
        multiply_rest<Config::kUnroll>(k_blocks - 1, block);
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
            if (live) reader.start_product(own.stage, step, partial);
            meanwhile(step);
            if (kLooksAhead && last) block = acquire(has_next);
            cute::warpgroup_wait<0>();
            partial.pin();
            if (live && last && !kReleasesLate) reader.release(own.stage);
            own.scales.template promote<kFirst>(step, totals[step], partial);
            if (live && last && kReleasesLate) reader.release(own.stage);
        }
    }

    // A block that is not live reads whatever scales lie in the first stage: a branch would cost registers.
    DG_DEVICE Block acquire(bool live) {
        Block block;
        block.stage = live ? reader.acquire() : 0;
        block.scales.load(reader.scales(block.stage), scale_row);
        return block;
    }
};

// FP8 in tiles of one step, with registers for a second product: each block is scaled and added while the next one's
// MMA runs. ptxas lets no MMA run on across the end of a loop, so a turn hands its last product over finished.
template <class Config>
struct OverlappedLoop {
    using Shape = WideShape<Config>;
    using Scales = Promotion<Config, 1>;

    static_assert(Shape::kSteps == 1 && !Scales::kReadsStageLate);

    struct Block {
        typename Shape::Values& product;
        Scales scales;
        uint32_t stage = 0;
    };

    StageReader<Config>& reader;
    typename Shape::Values (&totals)[1];
    typename Shape::Values& partial;
    int scale_row;

    template <class Vacate>
    DG_DEVICE void run(int k_blocks, Vacate vacate) {
        Block held{partial};
        if (k_blocks > 0) start(held);
        vacate(0, 1);
        totals[0] = {};
        cute::warpgroup_wait<0>();
        if (k_blocks == 0) return;
        release(held);
        multiply_rest<Config::kUnroll>(k_blocks - 1, held);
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

    DG_DEVICE void start(Block& block) {
        block.stage = reader.acquire();
        reader.start_product(block.stage, 0, block.product);
        block.scales.load(reader.scales(block.stage), scale_row);
    }

    DG_DEVICE void release(Block& block) {
        block.product.pin();
        reader.release(block.stage);
    }

    DG_DEVICE void promote(Block& block) { block.scales.template promote<false>(0, totals[0], block.product); }
};

// BF16: the tensor cores keep the whole sum.
template <class Config, int kRowSteps>
struct PlainLoop {
    using Shape = WideShape<Config>;

    static constexpr int kSteps = kRowSteps * Shape::kColumnSteps;

    StageReader<Config>& reader;
    typename Shape::Values (&totals)[Shape::kSteps];
    typename Shape::Values& partial;  // Only the FP8 loops use this and the next.
    int scale_row;

    template <class Vacate>
    DG_DEVICE void run(int k_blocks, Vacate vacate) {
        vacate(0, Shape::kSteps);
        if (k_blocks == 0) return;
        uint32_t in_flight = start(false);
#pragma unroll 1
        for (int block = 1; block < k_blocks; ++block) {
            const uint32_t next = start(true);
            cute::warpgroup_wait<1>();
            reader.release(in_flight);
            in_flight = next;
        }
        cute::warpgroup_wait<0>();
        reader.release(in_flight);
        pin();
    }

    DG_DEVICE uint32_t start(bool add) {
        const uint32_t stage = reader.acquire();
        pin();
        cute::warpgroup_arrive();
#pragma unroll
        for (int step = 0; step < kSteps; ++step)
            totals[step].template multiply_bf16<Config::kTransposedA, Config::kTransposedB>(reader.a(stage, step),
                                                                                            reader.b(stage, step), add);
        cute::warpgroup_commit_batch();
        return stage;
    }

    DG_DEVICE void pin() {
#pragma unroll
        for (int step = 0; step < kSteps; ++step) totals[step].pin();
    }
};

}  // namespace deep_gemm
