// What every kernel needs: integer helpers, thread coordinates and the order between grids.
#pragma once

#include <cute/arch/cluster_sm90.hpp>
#include <cute/arch/util.hpp>

#define DG_DEVICE __device__ __forceinline__

namespace deep_gemm {

constexpr uint32_t kAllLanes = 0xffffffff;

template <class T>
__host__ __device__ constexpr T ceil_div(T value, T divisor) {
    return (value + divisor - 1) / divisor;
}

template <class T>
__host__ __device__ constexpr T round_up(T value, T multiple) {
    return ceil_div(value, multiple) * multiple;
}

__host__ __device__ constexpr int greatest_common_divisor(int x, int y) {
    return y ? greatest_common_divisor(y, x % y) : x;
}

// Rounds each sum on its own, so that every path to an output gives the same bits.
DG_DEVICE float4 add_rounded(float4 x, float4 y) {
    return {__fadd_rn(x.x, y.x), __fadd_rn(x.y, y.y), __fadd_rn(x.z, y.z), __fadd_rn(x.w, y.w)};
}

// Tells the compiler that all lanes hold the same value, which lets it live in a uniform register.
template <class T>
DG_DEVICE T uniform(T value) {
    return __shfl_sync(kAllLanes, value, 0);
}

DG_DEVICE int lane_index() { return threadIdx.x % 32; }

// The same, but read anew each time. What is computed from it cannot be hoisted out of a loop and kept in registers.
DG_DEVICE int fresh_lane_index() {
    uint32_t lane;
    asm volatile("mov.u32 %0, %%laneid;" : "=r"(lane));
    __builtin_assume(lane < 32);
    return lane;
}

DG_DEVICE int warp_index() { return uniform(threadIdx.x / 32); }

// Lane i gets `combine` folded over the values of lanes 0 to i.
template <class Combine>
DG_DEVICE int warp_scan(int value, Combine combine) {
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
        const int before = __shfl_up_sync(kAllLanes, value, distance);
        if (lane_index() >= distance) value = combine(before, value);
    }
    return value;
}

DG_DEVICE int warp_running_sum(int value) {
    return warp_scan(value, [](int x, int y) { return x + y; });
}

// Lanes `distance` apart trade so that the lower ends with both their `x`, and the upper with both their `y`.
template <class T>
DG_DEVICE void transpose_pair(T& x, T& y, int distance) {
    const bool upper = lane_index() & distance;
    const T received = __shfl_xor_sync(kAllLanes, upper ? x : y, distance);
    x = upper ? received : x;
    y = upper ? y : received;
}

// A grid may start while the one before it still runs. Until this returns, that grid's writes may be invisible and
// its reads unfinished: a thread touches global memory only after it, or after a barrier signalled after it.
// `__ldg` and `const __restrict__` loads may be hoisted above it, so kernels use neither.
DG_DEVICE void wait_for_previous_grid() { asm volatile("griddepcontrol.wait;" ::: "memory"); }

// Lets the next grid start its prologue. Call it after `wait_for_previous_grid`, so that at most two grids overlap.
DG_DEVICE void allow_next_grid() { asm volatile("griddepcontrol.launch_dependents;"); }

template <class T>
DG_DEVICE T& dynamic_shared() {
    extern __shared__ __align__(1024) uint8_t dynamic_shared_bytes[];
    return *reinterpret_cast<T*>(dynamic_shared_bytes);
}

}  // namespace deep_gemm
