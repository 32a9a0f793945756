// Asynchronous copies: tiles by tensor map, runs of bytes, single words, and stores to another CTA.
#pragma once

#include <cute/arch/copy_sm90.hpp>
#include <deep_gemm/ptx/barrier.cuh>

namespace deep_gemm {

// Unless a method says otherwise, a map has three dimensions: the unit-stride one, rows, and matrices of a batch.
struct alignas(64) TensorMap {
    uint8_t opaque[128];

    DG_DEVICE void prefetch_descriptor() const {
        cute::prefetch_tma_descriptor(reinterpret_cast<const cute::TmaDescriptor*>(this));
    }

    // Into L2.
    DG_DEVICE void prefetch(int x, int row, int batch) const {
        cute::SM90_TMA_LOAD_3D::PREFETCH::copy(this, x, row, batch);
    }

    // What lies outside the tensor arrives as zeros. With `kMulticast`, both CTAs of a cluster of two get the box.
    template <bool kMulticast = false>
    DG_DEVICE void load(void* to, Barrier& barrier, int x, int row, int batch, uint64_t l2_policy) const {
        if constexpr (kMulticast)
            cute::SM90_TMA_LOAD_MULTICAST_3D::copy(this, &barrier.state, 0b11, l2_policy, to, x, row, batch);
        else
            cute::SM90_TMA_LOAD_3D::copy(this, &barrier.state, l2_policy, to, x, row, batch);
    }

    // For a map of five dimensions, whose box spans the second.
    template <bool kMulticast = false>
    DG_DEVICE void load_5d(void* to, Barrier& barrier, int x, int third, int fourth, int batch,
                           uint64_t l2_policy) const {
        if constexpr (kMulticast)
            cute::SM90_TMA_LOAD_MULTICAST_5D::copy(this, &barrier.state, 0b11, l2_policy, to, x, 0, third, fourth,
                                                   batch);
        else
            cute::SM90_TMA_LOAD_5D::copy(this, &barrier.state, l2_policy, to, x, 0, third, fourth, batch);
    }

    // What lies outside the tensor is dropped.
    DG_DEVICE void store(const void* from, int x, int row, int batch) const {
        cute::SM90_TMA_STORE_3D::copy(this, from, x, row, batch);
    }

    DG_DEVICE void add(const void* from, int x, int row, int batch) const {
        cute::SM90_TMA_REDUCE_ADD_3D::copy(this, from, x, row, batch);
    }
};

constexpr uint64_t kEvictNormal = uint64_t(cute::TMA::CacheHintSm90::EVICT_NORMAL);
constexpr uint64_t kEvictFirst = uint64_t(cute::TMA::CacheHintSm90::EVICT_FIRST);

DG_DEVICE void prefetch_to_l1(const void* address) { asm volatile("prefetch.global.L1 [%0];" ::"l"(address)); }
DG_DEVICE void prefetch_to_l2(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

// Both addresses and the size are multiples of 16 bytes.
DG_DEVICE void copy_bulk(void* to, const void* from, int bytes, Barrier& barrier) {
    cute::SM90_BULK_COPY_G2S::copy(from, &barrier.state, to, bytes);
}

DG_DEVICE void copy_async(float* to, const void* from) {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(cute::cast_smem_ptr_to_uint(to)), "l"(from)
                 : "memory");
}

// Unlike `prefetch_to_l1`, this spares a later load its trip to L2. It copies the first byte of the aligned word
// around `address` to `sink`, whose contents are then undefined.
DG_DEVICE void load_to_l1(const void* address, float4& sink) {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4, 1;" ::"r"(cute::cast_smem_ptr_to_uint(&sink)),
                 "l"(reinterpret_cast<uint64_t>(address) & ~3ull)
                 : "memory");
}

// Fills 16 aligned bytes: the first `bytes` from `from`, and the rest with zeros.
DG_DEVICE void copy_async_16(uint32_t to, const void* from, int bytes) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(bytes) : "memory");
}

// Returns when the three kinds of copy above, if this thread started them, have landed.
DG_DEVICE void wait_for_async_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// Writes to `to` in another CTA of the cluster, and counts the 16 bytes on that CTA's `barrier`.
DG_DEVICE void store_to_peer(float4* to, float4 value, Barrier& barrier, int rank) {
    const auto remote = [=](const void* local) {
        return cute::set_block_rank(cute::cast_smem_ptr_to_uint(local), rank);
    };
    asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%1, %2, %3, %4}, [%5];"
                 :
                 : "r"(remote(to)), "f"(value.x), "f"(value.y), "f"(value.z), "f"(value.w), "r"(remote(&barrier))
                 : "memory");
}

// Orders earlier ordinary accesses to shared memory before those of TMA and wgmma. A barrier alone does not: a warp's
// arrival can overtake its own reads, which would then see the next copy's data.
DG_DEVICE void fence_proxy_async() {
    compiler_fence();
    cutlass::arch::fence_view_async_shared();
}

// Returns when this thread's TMA stores are in global memory and ordered before its later ordinary accesses.
DG_DEVICE void finish_tma_stores() {
    asm volatile("cp.async.bulk.wait_group 0; fence.proxy.async.global;" ::: "memory");
}

}  // namespace deep_gemm
