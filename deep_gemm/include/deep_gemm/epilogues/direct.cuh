// Stores the swap-AB tile straight from registers: its few rows would not fill a box of TMA's.
#pragma once

#include <deep_gemm/epilogues/linear.cuh>
#include <deep_gemm/epilogues/swap_ab_terms.cuh>

namespace deep_gemm {

template <class Config>
class DirectEpilogue : public LinearEpilogue<Config> {
    using Shape = typename Config::Shape;

public:
    struct Params {
        LinearOutput output;
    };

    DG_DEVICE DirectEpilogue(const Params& params, const Geometry&, Nothing&, int warp)
        : output_(params.output), warp_(warp), plain_(output_.is_plain()), terms_(output_.terms, warp) {}

    DG_DEVICE void store(const Tile& tile, int step, typename Shape::Values (&totals)[Shape::kSteps]) {
        terms_.apply(tile, step, totals[step]);
        plain_ ? write_plain(tile, step, totals[step]) : write(tile, step, totals[step]);
    }

private:
    DG_DEVICE void write(const Tile& tile, int step, const typename Shape::Values& values) {
#pragma unroll
        for (int index = 0; index < Shape::kFragments && 8 * index < tile.rows; ++index)
            output_.write_fragment<Shape, false>(tile, warp_, fresh_lane_index(), step, index, values.fragment(index),
                                                 [](float4 x, int) { return x; });
    }

    // With a short K this is most of a tile's work. The transposes give each row to four lanes, and one more trade
    // gives each of those four neighbouring columns.
    DG_DEVICE void write_plain(const Tile& tile, int step, const typename Shape::Values& values) {
        const int lane = fresh_lane_index(), row = lane / 4;
        const int column = tile.column + Shape::warp_column(warp_, step) + lane % 2 * 8 + (lane & 2) * 2;
        const int rows = column < output_.columns() ? tile.rows - row : 0;
        uint8_t* to = output_.d.row_start(tile.d_batch, tile.row + row) + 2 * column;
#pragma unroll
        for (int index = 0; index < Shape::kFragments && 8 * index < tile.rows;
             ++index, to += 8 * output_.d.row_bytes) {
            const float4 x = values.fragment(index);
            uint2 bits{transpose_8x8(pack_pair<Dtype::kBfloat16>(x.x, x.y)),
                       transpose_8x8(pack_pair<Dtype::kBfloat16>(x.z, x.w))};
            transpose_pair(bits.x, bits.y, 1);
            if (8 * index < rows) *reinterpret_cast<uint2*>(to) = bits;
        }
    }

    // Of a warp's matrix of 16-bit values, in which lane l holds columns 2 * (l % 4) and the next, of row l / 4.
    DG_DEVICE static uint32_t transpose_8x8(uint32_t pair) {
        asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
        return pair;
    }

    const LinearOutput& output_;
    const int warp_;
    const bool plain_;
    SwapAbTerms<Config, false> terms_;
};

}  // namespace deep_gemm
