// The CUDA driver, opened on first use, so that importing the module needs none.
#pragma once

#include <cuda.h>
#include <dlfcn.h>

#include <cstddef>
#include <string>
#include <string_view>

#include "errors.hpp"

static_assert(CUDA_VERSION >= 12030, "deep_gemm needs cuda.h from CUDA 12.3 or newer");

namespace deep_gemm {

// cuda.h turns some names into versioned ones with macros; going through a second macro looks those up.
#define DG_QUOTE(name) #name
#define DG_DRIVER_FUNCTION(name) const decltype(&::name) name = find<decltype(&::name)>(DG_QUOTE(name))

// `CUdevResource` for SMs, which cuda.h declares only from 12.4 on.
struct alignas(8) SmResource {
    static constexpr int kType = 1;

    char header[96];
    unsigned sm_count;
    char rest[44];
};
#if CUDA_VERSION >= 12040
static_assert(sizeof(SmResource) == sizeof(CUdevResource) && SmResource::kType == CU_DEV_RESOURCE_TYPE_SM &&
              offsetof(SmResource, sm_count) == offsetof(CUdevResource, sm.smCount));
#endif

class Driver {
    void* const library_ = open();

public:
    DG_DRIVER_FUNCTION(cuInit);
    DG_DRIVER_FUNCTION(cuGetErrorName);
    DG_DRIVER_FUNCTION(cuGetErrorString);
    DG_DRIVER_FUNCTION(cuDeviceGet);
    DG_DRIVER_FUNCTION(cuDeviceGetAttribute);
    DG_DRIVER_FUNCTION(cuDevicePrimaryCtxRetain);
    DG_DRIVER_FUNCTION(cuCtxGetCurrent);
    DG_DRIVER_FUNCTION(cuCtxGetDevice);
    DG_DRIVER_FUNCTION(cuCtxPushCurrent);
    DG_DRIVER_FUNCTION(cuCtxPopCurrent);
    DG_DRIVER_FUNCTION(cuThreadExchangeStreamCaptureMode);
    DG_DRIVER_FUNCTION(cuLibraryLoadData);
    DG_DRIVER_FUNCTION(cuLibraryGetKernel);
    DG_DRIVER_FUNCTION(cuKernelGetAttribute);
    DG_DRIVER_FUNCTION(cuKernelSetAttribute);
    DG_DRIVER_FUNCTION(cuKernelGetFunction);
    DG_DRIVER_FUNCTION(cuTensorMapEncodeTiled);
    DG_DRIVER_FUNCTION(cuLaunchKernelEx);
    DG_DRIVER_FUNCTION(cuStreamGetCtx);

    // Null in drivers before CUDA 12.4, which have no green contexts.
    CUresult (*const cuStreamGetGreenCtx)(CUstream, void**) =
        reinterpret_cast<CUresult (*)(CUstream, void**)>(dlsym(library_, "cuStreamGetGreenCtx"));
    CUresult (*const cuGreenCtxGetDevResource)(void*, SmResource*, int) =
        reinterpret_cast<CUresult (*)(void*, SmResource*, int)>(dlsym(library_, "cuGreenCtxGetDevResource"));

    Driver() {
        const CUresult result = cuInit(0);
        if (result == CUDA_ERROR_NOT_INITIALIZED) {
            fail("could not start CUDA: {}; was this process forked from one that had used CUDA?", describe(result));
        }
        check(result, "start", "CUDA");
    }

    void check(CUresult result, std::string_view action, std::string_view subject) const {
        if (result != CUDA_SUCCESS) {
            fail("could not {} {}: {}", action, subject, describe(result));
        }
    }

    std::string describe(CUresult result) const {
        const char *name = nullptr, *meaning = nullptr;
        if (cuGetErrorName(result, &name) != CUDA_SUCCESS || cuGetErrorString(result, &meaning) != CUDA_SUCCESS) {
            return fmt::format("CUDA error {}", static_cast<int>(result));
        }
        return fmt::format("{} ({})", name, meaning);
    }

private:
    static void* open() {
        void* library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
        if (library == nullptr) {
            fail("could not open the NVIDIA driver: {}", dlerror());
        }
        return library;
    }

    template <typename Function>
    Function find(const char* name) const {
        void* function = dlsym(library_, name);
        if (function == nullptr) {
            fail("the NVIDIA driver has no {}; it must support CUDA 12 or newer", name);
        }
        return reinterpret_cast<Function>(function);
    }
};

#undef DG_DRIVER_FUNCTION
#undef DG_QUOTE

// If opening fails, the next call tries again.
inline const Driver& driver() {
    static const Driver instance;
    return instance;
}

}  // namespace deep_gemm
