// The inputs of a GEMM, as every kernel receives them.
#pragma once

#include <deep_gemm/ptx/copy.cuh>
#include <deep_gemm/ptx/mma.cuh>

namespace deep_gemm {

// FP32 scales at any strides, one for each row (or block of 128 rows) and block of K.
struct Scales {
    const float* data;
    int64_t row_stride, block_stride, batch_stride;

    DG_DEVICE const float* at(int batch, int row, int k_block) const {
        return data + batch * batch_stride + row * row_stride + k_block * block_stride;
    }

    // Whether a run of rows that starts at a multiple of four can travel by bulk copy.
    DG_DEVICE bool is_column_major_aligned() const {
        return row_stride == 1 && block_stride > 0 &&
               (reinterpret_cast<uint64_t>(data) / 4 | block_stride | batch_stride) % 4 == 0;
    }
};

// The start of each CTA's weights, which it pulls into L2 while the previous grid finishes.
// L2 is coherent, so that is safe whatever that grid still writes.
struct HeadStart {
    const uint8_t* b;
    int64_t row_stride, batch_stride;
    int row_bytes;
    int bytes;  // Of each row; perhaps none.

    // Two neighbouring threads call this for a row.
    DG_DEVICE void prefetch(int batch, int row, int first_byte) const {
        const uint8_t* from = b + batch * batch_stride + row * row_stride;
        const int end = min(first_byte + bytes, row_bytes);
#pragma unroll 1
        for (int byte = first_byte + threadIdx.x % 2 * 128; byte < end; byte += 256) prefetch_to_l2(from + byte);
    }
};

struct Operands {
    TensorMap a, b;
    Scales scale_a, scale_b;
    HeadStart head_start;
    int m, n, k_blocks;
    int stages;    // Buffers between the loads and the MMAs.
    int stream_b;  // Nonzero if `b` is read only once, so that L2 may drop it first.

    DG_DEVICE uint64_t b_policy() const { return stream_b ? kEvictFirst : kEvictNormal; }
};

// How the CTAs of a cluster work together. At most one of the three is above 1.
struct Teamwork {
    int along_m;  // 2: a pair takes tiles above each other, and each loads half of `b` for both.
    int along_n;  // 2: a pair takes tiles beside each other, and each loads half of `a` for both.
    int along_k;  // Up to 8 CTAs divide one tile's K.

    DG_DEVICE int sharers() const { return along_m * along_n; }
    DG_DEVICE int size() const { return sharers() * along_k; }
};

}  // namespace deep_gemm
