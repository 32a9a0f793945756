// Tensors in global memory whose dtype is known only at launch.
#pragma once

#include <cuda_fp16.h>

#include <deep_gemm/common.cuh>

namespace deep_gemm {

enum class Dtype : int { kBfloat16, kFloat16, kFloat32, kFloat8E8m0fnu };

template <Dtype kDtype>
DG_DEVICE uint32_t pack_pair(float low, float high) {
    uint32_t bits;
    if constexpr (kDtype == Dtype::kBfloat16)
        asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
    else
        asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
    return bits;
}

// These two take one of the 16-bit dtypes.
DG_DEVICE uint32_t pack_pair(Dtype dtype, float low, float high) {
    return dtype == Dtype::kBfloat16 ? pack_pair<Dtype::kBfloat16>(low, high) : pack_pair<Dtype::kFloat16>(low, high);
}

DG_DEVICE float widen(Dtype dtype, uint16_t bits) {
    return dtype == Dtype::kBfloat16 ? __uint_as_float(uint32_t(bits) << 16) : __half2float(__ushort_as_half(bits));
}

// A batch of matrices of scales, at any strides. With null data every scale is 1.
struct Scales {
    const uint8_t* data;
    int64_t row_bytes, block_bytes, batch_bytes;
    Dtype dtype;

    DG_DEVICE const uint8_t* at(int batch, int row, int k_block) const {
        return data + batch * batch_bytes + row * row_bytes + k_block * block_bytes;
    }

    DG_DEVICE bool is_fp32() const { return dtype == Dtype::kFloat32; }

    // Whether a run of rows that starts at a multiple of four can travel by bulk copy.
    DG_DEVICE bool is_column_major_aligned() const {
        return is_fp32() && row_bytes == 4 && block_bytes > 0 &&
               (reinterpret_cast<uint64_t>(data) | block_bytes | batch_bytes) % 16 == 0;
    }

    DG_DEVICE float read(const uint8_t* address) const { return value(load(address)); }

    // The two halves of `read`, for a thread that has work to do in between.
    DG_DEVICE uint32_t load(const uint8_t* address) const {
        uint32_t bits = 0x3f80;  // 1 in BF16, the dtype of a struct of zeros.
        if (is_fp32()) bits = *reinterpret_cast<const uint32_t*>(address);
        if (dtype == Dtype::kFloat8E8m0fnu) bits = *address;
        if (dtype <= Dtype::kFloat16 && data) bits = *reinterpret_cast<const uint16_t*>(address);
        return bits;
    }

    DG_DEVICE float value(uint32_t bits) const {
        // E8M0 is FP32's exponent, except that 0 is 2^-127 and 255 is NaN.
        const float power = __uint_as_float(bits << 23 | (bits == 0 || bits == 255) << 22);
        return is_fp32() ? __uint_as_float(bits) : dtype == Dtype::kFloat8E8m0fnu ? power : widen(dtype, bits);
    }

    // Those of four rows from `address` on, of which the first `count` exist.
    DG_DEVICE float4 read_four(const uint8_t* address, int count) const {
        if (is_fp32() && row_bytes == 4 && count >= 4 && reinterpret_cast<uint64_t>(address) % 16 == 0)
            return *reinterpret_cast<const float4*>(address);
        float4 x{};
#pragma unroll 1
        for (int i = min(count, 4) - 1; i >= 0; --i) x = {read(address + i * row_bytes), x.x, x.y, x.z};
        return x;
    }

    // They must be FP32.
    DG_DEVICE void write(int batch, int row, int k_block, float scale) const {
        *reinterpret_cast<float*>(const_cast<uint8_t*>(at(batch, row, k_block))) = scale;
    }
};

// A batch of BF16, FP16 or FP32 matrices with unit column stride and any alignment, four columns at a time.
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
            return {widen(dtype, bits.x), widen(dtype, bits.x >> 16), widen(dtype, bits.y), widen(dtype, bits.y >> 16)};
        }
        float4 values{};
#pragma unroll 1
        for (int i = min(columns - column, 4) - 1; i >= 0; --i) {
            const float value = dtype == Dtype::kFloat32 ? reinterpret_cast<const float*>(from)[i]
                                                         : widen(dtype, reinterpret_cast<const uint16_t*>(from)[i]);
            values = {value, values.x, values.y, values.z};
        }
        return values;
    }

    // An element, in two steps: a thread may have work to do in between.
    DG_DEVICE uint32_t bits(int batch, int row, int column) const {
        const uint8_t* from = at(batch, row, column);
        return dtype == Dtype::kFloat32 ? *reinterpret_cast<const uint32_t*>(from)
                                        : *reinterpret_cast<const uint16_t*>(from);
    }

    DG_DEVICE float value(uint32_t bits) const {
        return dtype == Dtype::kFloat32 ? __uint_as_float(bits) : widen(dtype, bits);
    }

    DG_DEVICE void store(int batch, int row, int column, int columns, float4 x) const {
        uint8_t* to = at(batch, row, column);
        if (is_whole(to, column, columns)) {
            if (dtype == Dtype::kFloat32)
                *reinterpret_cast<float4*>(to) = x;
            else
                *reinterpret_cast<uint2*>(to) = {pack_pair(dtype, x.x, x.y), pack_pair(dtype, x.z, x.w)};
            return;
        }
#pragma unroll 1
        for (int i = 0; i < min(columns - column, 4); ++i) {
            if (dtype == Dtype::kFloat32)
                reinterpret_cast<float*>(to)[i] = x.x;
            else
                reinterpret_cast<uint16_t*>(to)[i] = pack_pair(dtype, x.x, 0);
            x = {x.y, x.z, x.w, 0};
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
};

}  // namespace deep_gemm
