// One warp's share of `a @ b.T` in TF32, and of the sums of squares of the rows of `a`.
//
// Both operands must pass through registers, `a` to be widened and `b` to be rounded, and the work is bound by memory.
// So this uses the warp-level MMA. Being synchronous, that cannot read a register after it has been reused.
#pragma once

#include <cute/arch/mma_sm80.hpp>
#include <deep_gemm/ptx/wgmma.cuh>

namespace deep_gemm::prenorm {

constexpr int kSliceK = 32;  // What a warp multiplies at a time: 128 bytes of a row of `b`, and 64 of a row of `a`.

// Eight rows of 128 bytes, as TMA swizzles them.
struct alignas(1024) RowGroup {
    uint4 chunks[8][8];

    DG_DEVICE uint4 read(int row, int chunk) const { return chunks[row][chunk ^ row]; }
};

// The row of each group of `a` that this lane holds. Eight lanes read at once, half a row for each four, and the
// swizzle puts those halves in different banks only if the rows are four apart.
DG_DEVICE int row_in_group() { return lane_index() / 8 + (lane_index() & 4); }

// A lane's eight neighbouring values of one row of a slice, as TF32. The MMA does not mind the order of K as long as
// the operands agree, so the lane gives two of them to each of four MMAs.
struct Octet {
    uint32_t bits[8];

    DG_DEVICE float sum_of_squares() const {
        float sum = 0;
#pragma unroll
        for (uint32_t value : bits) sum = fmaf(__uint_as_float(value), __uint_as_float(value), sum);
        return sum;
    }
};

// A row of `a` holds two slices.
DG_DEVICE Octet read_a(const RowGroup& group, int half) {
    constexpr uint32_t kHigh = 0xffff0000;
    const uint4 p = group.read(row_in_group(), 4 * half + lane_index() % 4);
    return {{p.x << 16, p.x & kHigh, p.y << 16, p.y & kHigh, p.z << 16, p.z & kHigh, p.w << 16, p.w & kHigh}};
}

// Rounds to nearest, where the tensor cores would truncate.
DG_DEVICE Octet read_b(const RowGroup& group) {
    const int row = lane_index() / 4, chunk = 2 * (lane_index() % 4);
    const uint4 low = group.read(row, chunk), high = group.read(row, chunk + 1);
    Octet octet{{low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w}};
#pragma unroll
    for (uint32_t& value : octet.bits) asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(value) : "f"(__uint_as_float(value)));
    return octet;
}

// Starts from zero for each slice: the tensor cores truncate their sums, which would be a bias over a long K.
DG_DEVICE float4 product(const Octet& upper, const Octet& lower, const Octet& b) {
    float4 x{};
#pragma unroll
    for (int k = 0; k < 8; k += 2)
        cute::SM80_16x8x8_F32TF32TF32F32_TN::fma(x.x, x.y, x.z, x.w, upper.bits[k], lower.bits[k], upper.bits[k + 1],
                                                 lower.bits[k + 1], b.bits[k], b.bits[k + 1], x.x, x.y, x.z, x.w);
    return x;
}

// The sums are fragments, of one float4 a lane. Fragment `i * kColumnGroups + j` holds columns `8 * j + 2 * (lane % 4)`
// and the next, in row group `2 * i` and then in `2 * i + 1`. From `kSquares` on, each has parts of the squares of
// four row groups.
template <int kRows, int kColumns>
struct WarpSums {
    static constexpr int kRowGroups = kRows / 8, kColumnGroups = kColumns / 8;
    static constexpr int kSquares = kRowGroups / 2 * kColumnGroups;
    static constexpr int kFragments = kSquares + ceil_div(kRowGroups, 4);

    float4 fragments[kFragments];

    DG_DEVICE float4 fragment(int index) const { return fragments[index]; }

    // Only the first `rows` rows matter.
    DG_DEVICE void add_slice(const RowGroup* a, int half, const RowGroup* b, int rows) {
        Octet of_b[kColumnGroups];
#pragma unroll
        for (int j = 0; j < kColumnGroups; ++j) of_b[j] = read_b(b[j]);
#pragma unroll
        for (int i = 0; i < kRowGroups / 2; ++i) {
            // The branch also keeps ptxas from interleaving all the products, which would spill.
            if (i == 2 && rows <= 32) break;
            const Octet upper = read_a(a[2 * i], half), lower = read_a(a[2 * i + 1], half);
            float4& squares = fragments[kSquares + i / 2];
            (i % 2 ? squares.z : squares.x) += upper.sum_of_squares();
            (i % 2 ? squares.w : squares.y) += lower.sum_of_squares();
#pragma unroll
            for (int j = 0; j < kColumnGroups; ++j) add(i * kColumnGroups + j, product(upper, lower, of_b[j]));
        }
    }

    DG_DEVICE void add(int index, float4 x) { fragments[index] = add_rounded(fragments[index], x); }
};

}  // namespace deep_gemm::prenorm
