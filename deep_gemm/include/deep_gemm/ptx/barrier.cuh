// Barriers in shared memory, and a position in a ring of buffers that they guard.
#pragma once

#include <cutlass/arch/barrier.h>

#include <deep_gemm/common.cuh>

namespace deep_gemm {

// CUTLASS's wrappers order the hardware but not the compiler, which could move plain accesses across them.
DG_DEVICE void compiler_fence() { asm volatile("" ::: "memory"); }

// A barrier by its address in the cluster's shared memory.
struct RemoteBarrier {
    uint32_t address;

    DG_DEVICE RemoteBarrier plus_bytes(uint32_t bytes) const { return {address + bytes}; }

    DG_DEVICE void arrive() const {
        asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(address) : "memory");
    }
};

// A phase completes when the set number of arrivals, and all the bytes they announced, have come.
struct Barrier {
    using Impl = cutlass::arch::ClusterTransactionBarrier;

    uint64_t state;

    DG_DEVICE void init(int arrivals) { Impl::init(&state, arrivals); }

    DG_DEVICE void wait(uint32_t phase) {
        Impl::wait(&state, phase);
        compiler_fence();
    }

    DG_DEVICE void arrive() {
        compiler_fence();
        Impl::arrive(&state);
    }

    // With no branch, which would cost a lone warp more than the arrival.
    DG_DEVICE void arrive_if(bool wanted) {
        asm volatile("{ .reg .pred p; setp.ne.u32 p, %1, 0; @p mbarrier.arrive.shared::cta.b64 _, [%0]; }" ::"r"(
                         cute::cast_smem_ptr_to_uint(&state)),
                     "r"(uint32_t(wanted))
                     : "memory");
    }

    DG_DEVICE void arrive_expecting(uint32_t bytes) {
        compiler_fence();
        Impl::arrive_and_expect_tx(&state, bytes);
    }

    // The same barrier in any CTA of the cluster.
    DG_DEVICE RemoteBarrier remote(int rank) const {
        return {cute::set_block_rank(cute::cast_smem_ptr_to_uint(&state), rank)};
    }

    // Keeps the phase open until this thread's earlier `copy_async` calls have landed.
    DG_DEVICE void hold_for_async_copies() { cutlass::arch::cpasync_barrier_arrive(&state); }
};

// Producers wait on `empty` and signal `full`; consumers do the opposite.
struct alignas(16) StageBarriers {
    Barrier full, empty;

    DG_DEVICE void init(int producers, int consumers) {
        full.init(producers);
        empty.init(consumers);
    }
};

// Warps 0 to 3 call this. The hardware initialises one barrier at a time, and a loop would take six times as long.
template <int kStages>
DG_DEVICE void init_ring(StageBarriers (&ring)[kStages], int warp, int producers, int consumers) {
    if (!cute::elect_one_sync()) return;
#pragma unroll
    for (int first = 0; first < kStages; first += 4)
        if (first + 4 <= kStages || first + warp < kStages) ring[first + warp].init(producers, consumers);
}

struct RingCursor {
    uint32_t stage = 0, phase = 0;

    DG_DEVICE void wait_until_full(StageBarriers* ring) const { ring[stage].full.wait(phase); }

    // Passes at once on the first lap: a new barrier counts the phase before its first as complete.
    DG_DEVICE void wait_until_empty(StageBarriers* ring) const { ring[stage].empty.wait(phase ^ 1); }

    DG_DEVICE void advance(uint32_t stages) {
        if (++stage == stages) stage = 0, phase ^= 1;
    }

    // By at most a lap.
    DG_DEVICE void advance(uint32_t stages, uint32_t steps) {
        if ((stage += steps) >= stages) stage -= stages, phase ^= 1;
    }
};

// Orders the earlier accesses of `threads` threads, in whole warps, before their later ones. `__syncthreads` has id 0,
// and CUTLASS adds an offset to these.
DG_DEVICE void named_barrier_sync(int threads, int id) {
    compiler_fence();
    cutlass::arch::NamedBarrier::sync(threads, id);
    compiler_fence();
}

// Makes freshly initialised barriers visible to this CTA and its copy engine. In a cluster it also tells the peers,
// and every warp calls `cute::cluster_wait` once, at the latest before it first touches one of them.
DG_DEVICE void publish_barriers(bool in_cluster) {
    cutlass::arch::fence_barrier_init();
    __syncthreads();
    if (in_cluster) cute::cluster_arrive_relaxed();
}

}  // namespace deep_gemm
