// Makes `offsetof` a constant expression under every compiler, so that generated source can assert a layout.
#pragma once

#ifdef __CUDACC_RTC__
// NVRTC has no `__builtin_offsetof`, and the stand-in that CCCL defines cannot be evaluated at compile time.
#undef offsetof
#define offsetof(type, member) __INTADDR__(&((type*)0)->member)
#endif
