// Where the keys lie, and which of them each row of queries sees. Dense and paged logits differ in nothing else.
//
// Rows come in blocks that read the same keys. Keys come in tiles of 64, which arrive as one or two boxes of a tensor
// map whose coordinates are (slot, page). Ranges are clamped to the tensors, whatever the values that were read.
#pragma once

#include <deep_gemm/ptx/copy.cuh>
#include <deep_gemm/ptx/wgmma.cuh>

namespace deep_gemm::logits {

constexpr int kTileKeys = kWgmmaM;

// The keys from `begin` up to `end`, of which key j belongs in column j - origin. An empty range is all zeros.
struct Range {
    int begin, end, origin;

    DG_DEVICE static Range of(int begin, int end, int origin) {
        return begin < end ? Range{begin, end, origin} : Range{};
    }
};

// One run of keys for all rows: a single page, as far as the tensor maps know.
struct DenseKeys {
    static constexpr uint64_t kL2Policy = kEvictNormal;
    static constexpr int pages = 1;

    const int* starts;
    const int* ends;
    int count;
    int window;  // If positive, a row's columns count from its start, and it has this many.

    DG_DEVICE Range range(int block, int row, int block_rows) const {
        const int start = starts[block * block_rows + row], end = min(ends[block * block_rows + row], count);
        const bool overruns = window > 0 && int64_t(end) - start > window;
        return Range::of(max(start, 0), overruns ? start + window : end, window > 0 ? start : 0);
    }

    DG_DEVICE int boxes_per_tile() const { return 1; }
    DG_DEVICE int box_keys() const { return kTileKeys; }
    DG_DEVICE int slot(int box) const { return box * kTileKeys; }
    DG_DEVICE int page(int, int) const { return 0; }
    DG_DEVICE bool exists(int) const { return true; }
};

// A block is a request, and a box is one of its pages.
struct PagedKeys {
    // Each page is read once, and should not push the logits out of L2 before their reader comes.
    static constexpr uint64_t kL2Policy = kEvictFirst;

    const int* lengths;
    const int* table;
    int64_t table_pitch;
    int table_width;
    int pages;
    int page_keys;
    int max_length;
    int length_per_row;  // Otherwise a request has one length, that of its last row.

    DG_DEVICE Range range(int block, int row, int block_rows) const {
        const int length = max(lengths[length_per_row ? block * block_rows + row : block], 0);
        return Range::of(0, min(length - (length_per_row ? 0 : block_rows - 1 - row), max_length), 0);
    }

    DG_DEVICE int boxes_per_tile() const { return page_keys == kTileKeys ? 1 : 2; }
    DG_DEVICE int box_keys() const { return page_keys; }
    DG_DEVICE int slot(int) const { return 0; }

    DG_DEVICE int page(int block, int box) const {
        return box < table_width ? table[block * table_pitch + box] : pages;
    }

    DG_DEVICE bool exists(int page) const { return uint32_t(page) < uint32_t(pages); }
};

}  // namespace deep_gemm::logits
