// The warp that walks this CTA's share of the work, and copies its queries and keys into shared memory.
#pragma once

#include <deep_gemm/logits/schedule.cuh>

namespace deep_gemm::logits {

template <class Config>
class Loader {
    using S = Shape<Config>;
    using Keys = typename Config::Keys;

public:
    DG_DEVICE Loader(const Problem<Keys>& params, Shared<Config>& shared) : params_(params), shared_(shared) {}

    DG_DEVICE void run() {
        Schedule<Config>::for_each_job(params_, shared_.warp_costs, [&](int block, Span tiles) { load(block, tiles); });
        query_ring_.wait_until_empty(shared_.query_barriers);
        if (cute::elect_one_sync()) {
            shared_.jobs[query_ring_.stage].tiles = {};
            shared_.query_barriers[query_ring_.stage].full.arrive();
        }
    }

private:
    // Each lane looks up one page, a whole batch before its copy starts.
    DG_DEVICE void load(int block, Span tiles) {
        const Keys& source = params_.source;
        const int boxes = source.boxes_per_tile(), end = tiles.end * boxes;
        int next_pages = source.page(block, tiles.first * boxes + lane_index());
        load_queries(block, tiles);
#pragma unroll 1
        for (int batch = tiles.first * boxes; batch < end; batch += 32) {
            // Any page that does not exist becomes the first one beyond the tensor maps, where keys read as zeros.
            const int pages = min(uint32_t(next_pages), uint32_t(source.pages));
            next_pages = source.page(block, batch + 32 + lane_index());
#pragma unroll 1
            for (int i = 0; i < min(32, end - batch); ++i) {
                const int part = i & (boxes - 1);
                load_keys(part * source.box_keys(), source.slot(batch + i), __shfl_sync(kAllLanes, pages, i));
                if (part == boxes - 1) key_ring_.advance(Config::kStages);
            }
        }
    }

    // Rows that the block does not have are multiplied like the others, but their ranges are empty.
    DG_DEVICE void load_queries(int block, Span tiles) {
        const int lane = lane_index(), stage = query_ring_.stage, first_row = block * params_.block_rows;
        const Range range = lane < params_.live_rows(block) ? params_.range(block, lane) : Range{};
        auto& job = shared_.jobs[stage];
        query_ring_.wait_until_empty(shared_.query_barriers);
        if (lane < S::kBlockRows) job.ranges[lane] = range;
        __syncwarp();  // Orders every lane's range before the arrival that publishes it.
        if (cute::elect_one_sync()) {
            job.tiles = tiles, job.first_row = first_row;
            Barrier& full = shared_.query_barriers[stage].full;
            full.arrive_expecting(sizeof(shared_.queries[0]) + sizeof(shared_.weights[0]));
            params_.weights.load(shared_.weights[stage], full, 0, first_row, 0, kEvictNormal);
#pragma unroll
            for (int member = 0; member < Config::kTeamSize; ++member) {
                const int first_head = first_row * Config::kHeads + member * S::kColumns;
                params_.queries.load(shared_.queries[stage][member], full, 0, first_head, 0, kEvictNormal);
            }
        }
        query_ring_.advance(S::kQueryStages);
    }

    DG_DEVICE void load_keys(int key_in_tile, int slot, int page) {
        const int stage = key_ring_.stage;
        key_ring_.wait_until_empty(shared_.key_barriers);
        // The math warps may release a stage before its scales reach them. In the first lap nobody has read any.
        // The same fence orders an earlier lap's `fill_with_nan` before this copy.
        has_readers_ |= key_ring_.phase;
        if (has_readers_) fence_proxy_async();
        const int keys = params_.source.box_keys();
        const bool exists = params_.source.exists(page);
        float* const scales = &shared_.scales[stage][key_in_tile];
        if (!exists) fill_with_nan(scales, keys);
        if (cute::elect_one_sync()) {
            Barrier& full = shared_.key_barriers[stage].full;
            full.arrive_expecting(keys * (Config::kHeadDim + (exists ? sizeof(float) : 0)));
            params_.keys.load(shared_.keys[stage][key_in_tile], full, 0, slot, page, Keys::kL2Policy);
            if (exists) params_.scales.load(scales, full, slot, 0, page, Keys::kL2Policy);
        }
    }

    // Zeros would give plausible logits. A scale affects only its own key, which may lie beyond every range.
    DG_DEVICE static void fill_with_nan(float* scales, int count) {
        scales[lane_index()] = scales[count - 32 + lane_index()] = __uint_as_float(0x7fffffff);  // 32 or 64 of them.
        __syncwarp();  // Orders every lane's scales before the arrival that publishes them.
    }

    const Problem<Keys>& params_;
    Shared<Config>& shared_;
    RingCursor query_ring_, key_ring_;
    uint32_t has_readers_ = 0;
};

}  // namespace deep_gemm::logits
