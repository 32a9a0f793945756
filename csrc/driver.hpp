// The CUDA driver, opened on first use, so that importing the module needs none.
#pragma once

#include <cuda.h>
#include <dlfcn.h>

#include <string>
#include <string_view>

#include "errors.hpp"

static_assert(CUDA_VERSION >= 12030, "deep_gemm needs cuda.h from CUDA 12.3 or newer");

namespace deep_gemm {

// cuda.h turns some names into versioned ones with macros; going through a second macro looks those up.
#define DG_QUOTE(name) #name
#define DG_DRIVER_FUNCTION(name) const decltype(&::name) name = find<decltype(&::name)>(DG_QUOTE(name))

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
