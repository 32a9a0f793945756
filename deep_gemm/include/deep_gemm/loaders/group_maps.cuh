// Writes a tensor map for each group of two K-grouped operands, so that a group has its own row pitch and its own end.
#pragma once

#include <deep_gemm/schedulers/extents.cuh>

namespace deep_gemm {

// CTA g writes group g's pair. Nothing rewrites a map while a GEMM may be using it.
template <class Config>
struct GroupMaps {
    struct Params {
        TensorMap a, b;  // Patterns: right in all but address, length of K and row pitch.
        const uint8_t *a_data, *b_data;
        int64_t a_row_bytes,
            b_row_bytes;  // If the groups divide the rows of a [K, M or N] matrix; 0 for group matrices.
        TensorMap* maps;
        GroupLayout layout;
        int m, n;
    };

    static constexpr int kThreads = 32, kMinBlocks = 1, kSharedBytes = 0;

    DG_DEVICE static void run(const Params& params) {
        wait_for_previous_grid();
        allow_next_grid();
        const int group = blockIdx.x;
        Extent extent;
        ExtentWalk walk(params.layout);
        for (int seen = 0; seen <= group; seen += 32) walk.next(extent);
        extent = extent.of_lane(group % 32);
        write(params.maps + 2 * group, params.a, params.a_data, params.m, params.a_row_bytes, extent);
        write(params.maps + 2 * group + 1, params.b, params.b_data, params.n, params.b_row_bytes, extent);
    }

private:
    DG_DEVICE static void place_rows(uint32_t draft, const uint8_t* data, int64_t row_bytes, Extent extent) {
        if (extent.size() == 0) return;
        asm volatile(
            "tensormap.replace.tile.global_address.shared::cta.b1024.b64 [%0], %1;"
            "tensormap.replace.tile.global_dim.shared::cta.b1024.b32 [%0], 1, %2;"
            :
            : "r"(draft), "l"(data + extent.begin * row_bytes), "r"(extent.size())
            : "memory");
    }

    DG_DEVICE static void place_matrix(uint32_t draft, const uint8_t* data, int rows, Extent extent) {
        // A group that breaks the rule of 16 is never loaded. Rounding down keeps its map valid all the same.
        const uint32_t begin = extent.begin / 16 * 16, size = extent.end / 16 * 16 - begin;
        if (size == 0) return;
        // Before CUDA 12.5 this instruction took strides in units of 16 bytes.
        constexpr int kStrideUnit = __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ < 1205 ? 16 : 1;
        asm volatile(
            "tensormap.replace.tile.global_address.shared::cta.b1024.b64 [%0], %1;"
            "tensormap.replace.tile.global_dim.shared::cta.b1024.b32 [%0], 0, %2;"
            "tensormap.replace.tile.global_stride.shared::cta.b1024.b64 [%0], 0, %3;"
            :
            : "r"(draft), "l"(data + uint64_t(begin) * rows), "r"(size), "l"(uint64_t(size / kStrideUnit))
            : "memory");
    }

    DG_DEVICE static void write(TensorMap* to, const TensorMap& pattern, const uint8_t* data, int rows,
                                int64_t row_bytes, Extent extent) {
        __shared__ alignas(128) uint32_t draft[32];
        draft[lane_index()] = reinterpret_cast<const uint32_t*>(&pattern)[lane_index()];
        __syncwarp();
        const uint32_t at = cute::cast_smem_ptr_to_uint(draft);
        if (lane_index() == 0)
            row_bytes ? place_rows(at, data, row_bytes, extent) : place_matrix(at, data, rows, extent);
        __syncwarp();
        // Copies the draft out, and releases it to the tensor-map proxy. The GEMM's loader acquires it.
        cute::tma_descriptor_cp_fence_release(reinterpret_cast<cute::TmaDescriptor*>(to),
                                              *reinterpret_cast<cute::TmaDescriptor*>(draft));
        __syncwarp();
    }
};

}  // namespace deep_gemm
