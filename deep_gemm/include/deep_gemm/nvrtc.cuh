// Lets NVRTC accept the source that nvcc accepts. Generated source includes this before anything else.
#pragma once

#ifdef __CUDACC_RTC__

// CuTe would declare `std::tuple_size` in a way that clashes with recent CCCL. Without the declaration its containers
// have no structured bindings, so kernels use none on them.
#include <cute/config.hpp>
#undef CUTE_STL_NAMESPACE_IS_CUDA_STD

// NVRTC has no `__builtin_offsetof`, and the stand-in that CCCL defines cannot be evaluated at compile time.
// Its header comes first, or it would define that again later.
#include <cuda/std/cstddef>
#undef offsetof
#define offsetof(type, member) __INTADDR__(&((type*)0)->member)

#endif
