// The kernel for few rows, whose time goes into reading the weights. They take the MMA's M side and the tokens its N
// side, so nothing is padded to 64 rows. A CTA computes one tile, or its cluster rank's part of that tile's K.
#pragma once

#include <deep_gemm/epilogues/cluster_sum.cuh>
#include <deep_gemm/gemm/operands.cuh>

namespace deep_gemm {

template <class Config>
class ThinGemm {
    static constexpr int kTokens = Config::kTokens, kBlocks = Config::kStageBlocks, kMaxStages = 16;
    static constexpr int kMathWarps = 4 * Config::kWarpgroups, kColumns = kMathWarps * kWarpRows;
    static_assert(128 % kColumns == 0, "a tile has one scale of `b`");

    using Values = Accumulator<kTokens>;
    using Sum = ClusterSum<kMathWarps, kTokens / 8>;

    struct alignas(1024) Stage {
        uint8_t b[kBlocks][kColumns][kBlockK], a[kBlocks][kTokens][kBlockK];
    };

    // The stages follow this, and after them the products of the two scales for each block of K and token.
    struct alignas(1024) Shared {
        typename Sum::Shared sum;
        StageBarriers barriers[kMaxStages];

        DG_DEVICE Stage* stages() { return reinterpret_cast<Stage*>(this + 1); }
    };

    struct Work {
        int batch, row, column, k_begin, k_end;
    };

public:
    struct Params {
        Operands operands;
        Output output;
        int parts;  // Of K: the cluster's size.
    };

    static constexpr int kThreads = 32 * (kMathWarps + 1), kMinBlocks = 2, kSharedBytes = sizeof(Shared);

    DG_DEVICE static void run(const Params& params) {
        Shared& shared = dynamic_shared<Shared>();
        const int warp = warp_index();
        const Work work = find_work(params);
        if (warp == kMathWarps && cute::elect_one_sync()) {
            params.operands.b.prefetch_descriptor();
            params.operands.a.prefetch_descriptor();
        }
        if (const int column = work.column + threadIdx.x / 2; warp < kMathWarps && column < params.operands.n)
            params.operands.head_start.prefetch(work.batch, column, work.k_begin * kBlockK);
        if (warp < 4) init_ring(shared.barriers, warp, 1, kMathWarps);
        if (threadIdx.x == 96) shared.sum.init(params.parts);
        publish_barriers(params.parts > 1);

        if (warp == kMathWarps) {
            if (cute::elect_one_sync()) load(params.operands, work, shared);
            __syncwarp();
            if (params.parts > 1) cute::cluster_wait();
            return;
        }
        Sum sum(shared.sum, warp, params.parts);
        float* products = reinterpret_cast<float*>(shared.stages() + params.operands.stages);
        if (params.parts > 1) cute::cluster_wait();
        if constexpr (Config::kScaled)
            load_scale_products(params.operands, work, products);
        else
            wait_for_previous_grid();
        sum.push(multiply(params.operands, work, shared, products, warp));
        store(params, work, sum);
    }

private:
    DG_DEVICE static Work find_work(const Params& params) {
        const uint32_t units = ceil_div(params.operands.k_blocks, kBlocks), rank = cute::block_rank_in_cluster();
        return {int(blockIdx.z), int(blockIdx.y * kTokens), int(cute::cluster_id_in_grid().x * kColumns),
                int(rank * units / params.parts * kBlocks), int((rank + 1) * units / params.parts * kBlocks)};
    }

    DG_DEVICE static void load(const Operands& operands, const Work& work, Shared& shared) {
        wait_for_previous_grid();
        allow_next_grid();
        RingCursor ring;
#pragma unroll 1
        for (int block = work.k_begin; block < work.k_end; block += kBlocks, ring.advance(operands.stages)) {
            Stage& stage = shared.stages()[ring.stage];
            Barrier& full = shared.barriers[ring.stage].full;
            ring.wait_until_empty(shared.barriers);
            full.arrive_expecting(sizeof(Stage));
#pragma unroll
            for (int i = 0; i < kBlocks; ++i)
                operands.b.load(stage.b[i], full, (block + i) * kBlockK, work.column, work.batch, operands.b_policy());
#pragma unroll
            for (int i = 0; i < kBlocks; ++i)
                operands.a.load(stage.a[i], full, (block + i) * kBlockK, work.row, work.batch, kEvictNormal);
        }
    }

    // All of them at once, while the first tiles travel. A block past the end of K counts for nothing.
    DG_DEVICE static void load_scale_products(const Operands& operands, const Work& work, float* products) {
        // Each thread keeps to one token and takes every `kStep`-th block.
        constexpr int kBatch = 8, kMathThreads = 32 * kMathWarps, kStep = kMathThreads / kTokens;
        const int token = threadIdx.x % kTokens, first = work.k_begin + threadIdx.x / kTokens;
        const int end = threadIdx.x < kStep * kTokens ? work.k_end : 0;
        const int live_end = work.row + token < operands.m ? min(end, operands.k_blocks) : 0;
        const float* from_a = operands.scale_a.at(work.batch, work.row + token, first);
        const float* from_b = operands.scale_b.at(work.batch, work.column / 128, first);
        float* to = products + threadIdx.x;
        if (first < live_end) prefetch_to_l2(from_b);
        wait_for_previous_grid();
#pragma unroll 1
        for (int block = first; block < end; block += kBatch * kStep) {
            float of_a[kBatch] = {}, of_b[kBatch] = {};
#pragma unroll
            for (int i = 0; i < kBatch; ++i) {
                if (block + i * kStep < live_end) of_a[i] = *from_a, of_b[i] = *from_b;
                from_a += kStep * operands.scale_a.block_stride, from_b += kStep * operands.scale_b.block_stride;
            }
#pragma unroll
            for (int i = 0; i < kBatch; ++i, to += kStep * kTokens)
                if (block + i * kStep < end) *to = of_a[i] * of_b[i];
        }
        compiler_fence();
        cutlass::arch::NamedBarrier::sync(kMathThreads, 0);  // Every warp reads what the others wrote.
        compiler_fence();
    }

    DG_DEVICE static Values multiply(const Operands& operands, const Work& work, Shared& shared, const float* products,
                                     int warp) {
        const TileAddress b = TileAddress::of(shared.stages()->b[0][warp / 4 * kSlabRows]);
        const TileAddress a = TileAddress::of(shared.stages()->a);
        const float2* scales = reinterpret_cast<const float2*>(products) + lane_index() % 4;
        Values total{};
        RingCursor ring;
#pragma unroll 1
        for (int block = work.k_begin; block < work.k_end; block += kBlocks, ring.advance(operands.stages)) {
            const uint32_t stage_rows = ring.stage * (sizeof(Stage) / kBlockK);
            ring.wait_until_full(shared.barriers);
            multiply_stage(b.plus_rows(stage_rows), a.plus_rows(stage_rows), scales, shared.barriers[ring.stage].empty,
                           total);
            scales += kBlocks * kTokens / 2;
        }
        return total;
    }

    DG_DEVICE static void multiply_stage(TileAddress b, TileAddress a, const float2* scales, Barrier& empty,
                                         Values& total) {
        Values partials[kBlocks];
#pragma unroll
        for (int i = 0; i < kBlocks; ++i) (Config::kScaled ? partials[i] : total).pin();
        cute::warpgroup_arrive();
#pragma unroll
        for (int i = 0; i < kBlocks; ++i) {
            if constexpr (Config::kScaled)
                partials[i].multiply(b.plus_rows(i * kColumns), a.plus_rows(i * kTokens));
            else
                total.multiply_bf16(b.plus_rows(i * kColumns), a.plus_rows(i * kTokens), true);
        }
        cute::warpgroup_commit_batch();

        float2 pairs[kBlocks * kTokens / 8];
#pragma unroll
        for (int i = 0; i < kBlocks * kTokens / 8 && Config::kScaled; ++i) pairs[i] = scales[4 * i];
        cute::warpgroup_wait<0>();
        if (lane_index() == 0) empty.arrive();
        if constexpr (!Config::kScaled) total.pin();
#pragma unroll
        for (int i = 0; i < kBlocks && Config::kScaled; ++i) {
            partials[i].pin();
#pragma unroll
            for (int j = 0; j < Values::kValues; ++j) {
                const float2 pair = pairs[i * kTokens / 8 + j / 4];
                total[j] = fmaf(j % 2 ? pair.y : pair.x, partials[i][j], total[j]);
            }
        }
    }

    DG_DEVICE static void store(const Params& params, const Work& work, Sum& sum) {
        const int lane = lane_index();
        sum.write(params.output, [&](int warp, int index, float4 x, auto write) {
            // From two tokens by two columns in each lane, to four neighbouring columns of one token.
            transpose_pair(x.x, x.y, 4), transpose_pair(x.z, x.w, 4);
            transpose_pair(x.x, x.z, 8), transpose_pair(x.y, x.w, 8);
            const int row = work.row + index * 8 + lane % 4 * 2 + lane / 4 % 2;
            const int column = work.column + warp * kWarpRows + (lane & 8) + lane / 16 * 4;
            write(work.batch, row, column, x, row < params.operands.m);
        });
    }
};

}  // namespace deep_gemm
