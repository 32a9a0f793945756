// `d = alpha * product + bias + c` for any dtype and alignment, four columns at a time.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <deep_gemm/gemm/operands.cuh>

namespace deep_gemm {

enum class Dtype : int { kBfloat16, kFloat16, kFloat32 };

template <Dtype kDtype>
DG_DEVICE uint32_t pack_pair(float low, float high) {
    uint32_t bits;
    if constexpr (kDtype == Dtype::kBfloat16)
        asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
    else
        asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
    return bits;
}

// Rounds each sum on its own, so that every path to the output gives the same bits.
DG_DEVICE float4 add_rounded(float4 x, float4 y) {
    return {__fadd_rn(x.x, y.x), __fadd_rn(x.y, y.y), __fadd_rn(x.z, y.z), __fadd_rn(x.w, y.w)};
}

// A batch of matrices with unit column stride, whose dtype is known only at run time.
struct Matrix {
    uint8_t* data;
    int64_t row_bytes, batch_bytes;
    Dtype dtype;

    // Reads columns `column` to `column + 3`, as far as they are below `columns`.
    DG_DEVICE float4 load(int batch, int row, int column, int columns) const {
        const uint8_t* from = at(batch, row, column);
        if (is_whole(from, column, columns)) {
            if (dtype == Dtype::kFloat32) return *reinterpret_cast<const float4*>(from);
            const uint2 bits = *reinterpret_cast<const uint2*>(from);
            return {widen(bits.x), widen(bits.x >> 16), widen(bits.y), widen(bits.y >> 16)};
        }
        float4 values{};
#pragma unroll 1
        for (int i = min(columns - column, 4) - 1; i >= 0; --i) {
            const float value = dtype == Dtype::kFloat32 ? reinterpret_cast<const float*>(from)[i]
                                                         : widen(reinterpret_cast<const uint16_t*>(from)[i]);
            values = {value, values.x, values.y, values.z};
        }
        return values;
    }

    DG_DEVICE void store(int batch, int row, int column, int columns, float4 values) const {
        uint8_t* to = at(batch, row, column);
        if (is_whole(to, column, columns)) {
            if (dtype == Dtype::kFloat32)
                *reinterpret_cast<float4*>(to) = values;
            else
                *reinterpret_cast<uint2*>(to) = {narrow(values.x, values.y), narrow(values.z, values.w)};
            return;
        }
#pragma unroll 1
        for (int i = 0; i < min(columns - column, 4); ++i) {
            if (dtype == Dtype::kFloat32)
                reinterpret_cast<float*>(to)[i] = values.x;
            else
                reinterpret_cast<uint16_t*>(to)[i] = narrow(values.x, 0);
            values = {values.y, values.z, values.w, 0};
        }
    }

    DG_DEVICE uint8_t* row_start(int batch, int row) const { return data + batch * batch_bytes + row * row_bytes; }

    DG_DEVICE uint8_t* at(int batch, int row, int column) const {
        return row_start(batch, row) + int64_t(column) * element_bytes();
    }

private:
    DG_DEVICE int element_bytes() const { return dtype == Dtype::kFloat32 ? 4 : 2; }

    DG_DEVICE bool is_whole(const uint8_t* address, int column, int columns) const {
        return column + 4 <= columns && (reinterpret_cast<uint64_t>(address) & (4 * element_bytes() - 1)) == 0;
    }

    DG_DEVICE float widen(uint16_t bits) const {
        return dtype == Dtype::kBfloat16 ? __uint_as_float(uint32_t(bits) << 16) : __half2float(__ushort_as_half(bits));
    }

    DG_DEVICE uint32_t narrow(float low, float high) const {
        return dtype == Dtype::kBfloat16 ? pack_pair<Dtype::kBfloat16>(low, high)
                                         : pack_pair<Dtype::kFloat16>(low, high);
    }
};

// Leaves `gap` columns of the output untouched inside each head of `width` columns, before its last `right`.
// No box or group of four columns may straddle a gap.
struct HeadGaps {
    uint32_t width, right, gap;

    DG_DEVICE int place(int column) const { return gap ? column + gap * ((column + right) / width) : column; }
};

struct Output {
    // The fastest way for staged rows to reach `d`.
    enum Route : int { kByThreads, kTmaStore, kTmaAdd };

    TensorMap map;
    Matrix d, c, bias;  // The last two may be null.
    Scales scale_d;     // Where an epilogue that casts to FP8 puts its scales.
    int* signal;        // Null, or a counter for each slab of each matrix, which counts its finished tiles.
    int signals_per_batch;
    int columns;
    float alpha;
    Route route;
    int has_map;  // Whether this kernel stages rows in the dtype of `d`, and can take that route.
    HeadGaps heads;

    // With no bias, the value whose addition changes no bit of anything.
    DG_DEVICE float4 bias_of(int column) const {
        return bias.data ? bias.load(0, 0, column, columns) : float4{-0.0f, -0.0f, -0.0f, -0.0f};
    }

    DG_DEVICE float4 scale_and_bias(int column, float4 x) const {
        const float4 y = bias_of(column);
        return {fmaf(alpha, x.x, y.x), fmaf(alpha, x.y, y.y), fmaf(alpha, x.z, y.z), fmaf(alpha, x.w, y.w)};
    }

    // Adds `c` and stores. Columns past the end are dropped; the caller checks the row.
    DG_DEVICE void write(int batch, int row, int column, float4 x) const {
        if (c.data) x = add_rounded(x, c.load(batch, row, column, columns));
        const int placed = heads.place(column);
        d.store(batch, row, placed, columns + placed - column, x);
    }

    // Aligned BF16 rows, with nothing to add and no gaps.
    DG_DEVICE bool is_plain() const {
        return route == kTmaStore && d.dtype == Dtype::kBfloat16 && !bias.data && !heads.gap;
    }

    DG_DEVICE void write_plain(int batch, int row, int column, float4 x, bool live) const {
        const uint2 bits{pack_pair<Dtype::kBfloat16>(alpha * x.x, alpha * x.y),
                         pack_pair<Dtype::kBfloat16>(alpha * x.z, alpha * x.w)};
        uint2* to = reinterpret_cast<uint2*>(d.row_start(batch, row) + 2 * column);
        if (live && column < columns) *to = bits;
    }

    // A whole warp calls this.
    DG_DEVICE void zero_row(int row) const {
        if (route == kByThreads) {
#pragma unroll 1
            for (int column = 4 * lane_index(); column < columns; column += 128) d.store(0, row, column, columns, {});
            return;
        }
        // What suits TMA is made of whole, aligned vectors.
        uint4* const vectors = reinterpret_cast<uint4*>(d.row_start(0, row));
        const int count = reinterpret_cast<uint4*>(d.at(0, row, columns)) - vectors;
#pragma unroll 4
        for (int i = lane_index(); i < count; i += 32) __stcs(vectors + i, {});
    }
};

}  // namespace deep_gemm
