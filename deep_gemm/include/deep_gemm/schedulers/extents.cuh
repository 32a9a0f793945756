// Turns a description of groups, which lives on the GPU and may hold anything, into ranges that lie inside the tensors.
#pragma once

#include <deep_gemm/ptx/copy.cuh>

namespace deep_gemm {

struct GroupLayout {
    enum Kind : int {
        kRowIds,  // Each row's group. A walk supposes that an aligned block holds one group, live rows first.
        kEnds,    // Each group's end. A group starts at the aligned end of the one before.
        kCounts,  // Each group's size. Every group has a matrix of its own.
        kSizes,   // Each group's size. The groups follow one another.
    };

    const int* values;
    Kind kind;
    int groups;
    int limit;  // The length of the dimension that the groups divide.
    int alignment;

    // The group that a row's id names, or -1.
    DG_DEVICE int group_of_row(int row) const { return uint32_t(values[row]) < uint32_t(groups) ? values[row] : -1; }
};

// `[begin, end)` belongs to the group and `[end, padded_end)` is padding. Either may be empty.
struct Extent {
    int group, begin, end, padded_end;

    DG_DEVICE int size() const { return end - begin; }

    DG_DEVICE Extent of_lane(int lane) const {
        return {__shfl_sync(kAllLanes, group, lane), __shfl_sync(kAllLanes, begin, lane),
                __shfl_sync(kAllLanes, end, lane), __shfl_sync(kAllLanes, padded_end, lane)};
    }
};

// Walks a layout in order with a whole warp, one extent for each lane at a time. Spare lanes get empty extents.
class ExtentWalk {
public:
    DG_DEVICE explicit ExtentWalk(const GroupLayout& layout) : layout_(layout) {}

    DG_DEVICE bool next(Extent& extent) {
        if (layout_.kind == GroupLayout::kRowIds) {
            if (cursor_ >= layout_.limit) return false;
            extent = next_runs();
        } else {
            if (cursor_ >= layout_.groups) return false;
            extent = next_groups();
        }
        return true;
    }

private:
    DG_DEVICE Extent next_groups() {
        const int group = cursor_ + lane_index(), limit = layout_.limit;
        cursor_ += 32;
        const int value = group < layout_.groups ? min(max(layout_.values[group], 0), limit) : 0;
        if (layout_.kind == GroupLayout::kCounts) return {group, 0, value, value};

        const bool adds = layout_.kind == GroupLayout::kSizes;
        const auto combine = [=](int x, int y) { return adds ? x + min(y, limit - x) : max(x, y); };
        const int end = combine(last_end_, warp_scan(value, combine));
        const int below = __shfl_up_sync(kAllLanes, end, 1), previous_end = lane_index() ? below : last_end_;
        last_end_ = __shfl_sync(kAllLanes, end, 31);
        if (adds) return {group, previous_end, end, end};

        const int begin = aligned(previous_end);
        return end > begin ? Extent{group, begin, end, aligned(end)} : Extent{group, begin, begin, begin};
    }

    // Each lane reads a block. Neighbouring blocks of one group join into a run, which its first lane reports.
    DG_DEVICE Extent next_runs() {
        const int lane = lane_index();
        const int begin = min(cursor_ + lane * layout_.alignment, layout_.limit);
        const int padded_end = min(begin + layout_.alignment, layout_.limit);
        int group = -1, end = begin;
        if (begin < padded_end) {
#pragma unroll
            for (int line = 32; line < 128; line += 32)  // For the search, and for whoever checks its result.
                prefetch_to_l1(layout_.values + min(begin + line, padded_end - 1));
            group = layout_.values[begin];
            const bool full = layout_.values[padded_end - 1] == group;
            if (group >= 0 && group < layout_.groups) end = full ? padded_end : live_end(group, begin, padded_end);
        }

        const int open_group = end > begin && end == padded_end ? group : -1;
        const bool joins = __shfl_up_sync(kAllLanes, open_group, 1) == group && end > begin && lane > 0;
        const uint32_t heads = __ballot_sync(kAllLanes, !joins), later_heads = heads >> lane >> 1;
        const int tail = later_heads ? lane + __ffs(later_heads) - 1 : 31;
        const Extent run{group, begin, __shfl_sync(kAllLanes, end, tail), __shfl_sync(kAllLanes, padded_end, tail)};

        // A run that may go on past these blocks waits for the next round, unless it fills this one.
        const bool defer = __shfl_sync(kAllLanes, open_group, 31) >= 0 && heads != 1;
        const int taken = defer ? 31 - __clz(heads) : 32;
        cursor_ += taken * layout_.alignment;
        return joins || lane >= taken ? Extent{} : run;
    }

    // An eight-way search for the end of a block's live rows: few rounds, since each waits for memory.
    DG_DEVICE int live_end(int group, int last_live, int bound) const {
        while (bound - last_live > 1) {
            const int step = ceil_div(bound - last_live, 8);
            int live = 0;
#pragma unroll
            for (int i = 1; i < 8; ++i)
                live += last_live + i * step < bound && layout_.values[min(last_live + i * step, bound - 1)] == group;
            last_live += live * step;
            bound = min(bound, last_live + step);
        }
        return bound;
    }

    DG_DEVICE int aligned(int row) const { return min(int(round_up<uint32_t>(row, layout_.alignment)), layout_.limit); }

    const GroupLayout& layout_;
    int cursor_ = 0;  // The next group or, with row ids, the next row.
    int last_end_ = 0;
};

}  // namespace deep_gemm
