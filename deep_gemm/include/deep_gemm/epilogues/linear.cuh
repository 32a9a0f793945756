// `d = alpha * product + bias + c` for any dtype and alignment, four columns at a time.
#pragma once

#include <deep_gemm/epilogues/epilogue.cuh>

namespace deep_gemm {

// Leaves `gap` columns of the output untouched inside each head of `width` columns, before its last `right`.
// No box or group of four columns may straddle a gap.
struct HeadGaps {
    uint32_t width, right, gap;

    DG_DEVICE int place(int column) const { return gap ? column + gap * ((column + right) / width) : column; }
};

struct LinearOutput {
    // The fastest way for rows to reach `d`.
    enum Store : int { kByThreads, kTmaStore, kTmaAdd, kTmaStoreSum };

    Matrix d;
    Store store;
    HeadGaps heads;
    ColumnTerms terms;
    Matrix c;  // May be null.

    DG_DEVICE int columns() const { return terms.n; }

    // Adds `c` and stores. Columns past the end are dropped; the caller checks the row.
    DG_DEVICE void write(int batch, int row, int column, float4 x) const {
        if (c.data) x = add_rounded(x, c.load(batch, row, column, columns()));
        const int placed = heads.place(column);
        d.store(batch, row, placed, columns() + placed - column, x);
    }

    // Aligned BF16 rows, with no `c` and no gaps.
    DG_DEVICE bool is_plain() const { return store == kTmaStore && d.dtype == Dtype::kBfloat16 && !heads.gap; }

    // Stores a fragment of either kernel's tile, after `finish(values, column)`. Nothing hides the time that this
    // takes, so the usual output has a short path of its own.
    template <class Shape, bool kPlain, class Finish>
    DG_DEVICE void write_fragment(const Tile& tile, int warp, int lane, int step, int index, float4 x,
                                  Finish finish) const {
        const Position at = Shape::by_columns(x, warp, lane, step, index);
        const int row = tile.row + at.row, column = tile.column + at.column;
        const bool live = at.row < tile.rows && column < columns();
        if constexpr (kPlain) {
            x = finish(x, column);
            const uint2 bits{pack_pair<Dtype::kBfloat16>(x.x, x.y), pack_pair<Dtype::kBfloat16>(x.z, x.w)};
            uint2* to = reinterpret_cast<uint2*>(d.row_start(tile.d_batch, row) + 2 * column);
            if (live) *to = bits;
        } else if (live) {
            write(tile.d_batch, row, column, finish(x, column));
        }
    }

    // A whole warp calls this.
    DG_DEVICE void zero_row(int row) const {
        if (store == kByThreads) {
#pragma unroll 1
            for (int column = 4 * lane_index(); column < columns(); column += 128)
                d.store(0, row, column, columns(), {});
            return;
        }
        // What suits TMA is made of whole, aligned vectors.
        uint4* const vectors = reinterpret_cast<uint4*>(d.row_start(0, row));
        const int count = reinterpret_cast<uint4*>(d.at(0, row, columns())) - vectors;
#pragma unroll 4
        for (int i = lane_index(); i < count; i += 32) __stcs(vectors + i, {});
    }
};

// What the epilogues whose `Params` have such an `output` share.
template <class Config>
struct LinearEpilogue : EpilogueDefaults {
    template <class Params>
    DG_DEVICE static void prefetch(const Params& params, const Tile& tile, float4& sink) {
        params.output.terms.template prefetch<Config>(tile, sink);
    }

    template <class Params>
    DG_DEVICE static void zero_row(const Params& params, int row) {
        params.output.zero_row(row);
    }
};

}  // namespace deep_gemm
