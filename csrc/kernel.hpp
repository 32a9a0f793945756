// Machine code, loaded once for all devices and never unloaded: a captured graph may hold it.
#pragma once

#include <map>
#include <mutex>
#include <string>

#include "device.hpp"

namespace deep_gemm {

// A kernel that is ready to launch on one device.
struct LoadedKernel {
    Device device;
    CUkernel any_context;
    CUfunction primary_context;  // Saves the driver a look-up at each launch.
};

class Kernel {
public:
    Kernel(std::string cubin, std::string name) : cubin_(std::move(cubin)), name_(std::move(name)) {}

    const std::string& name() const { return name_; }

    // Prepares launches with `shared_bytes` of dynamic shared memory. Calls after the first are cheap.
    LoadedKernel load(int ordinal, int shared_bytes) {
        const Device device = Device::get(ordinal);
        const DeviceGuard guard(device);
        const RelaxedCapture relaxed;
        const std::lock_guard lock(mutex_);
        if (handle_ == nullptr) {
            load_library();
        }
        OnDevice& state = devices_[device.handle];
        if (state.max_shared_bytes < 0) {
            state.max_shared_bytes = allow_all_shared_memory(device);
        }
        if (shared_bytes < 0 || shared_bytes > state.max_shared_bytes) {
            fail("{} asks for {} bytes of dynamic shared memory, but device {} allows it {}", name_, shared_bytes,
                 ordinal, state.max_shared_bytes);
        }
        if (shared_bytes > kMuchSharedBytes && !state.prefers_shared) {
            set(CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT, CU_SHAREDMEM_CARVEOUT_MAX_SHARED, device);
            state.prefers_shared = true;
        }
        if (state.function == nullptr && guard.in_primary_context()) {
            driver().check(driver().cuKernelGetFunction(&state.function, handle_), "load", name_);
        }
        return {device, handle_, state.function ? state.function : reinterpret_cast<CUfunction>(handle_)};
    }

private:
    // Above this, a kernel asks for the largest carve-out, which leaves room for the next kernel to start beside it.
    // Below, it keeps the L1 cache.
    static constexpr int kMuchSharedBytes = 48 * 1024;

    struct OnDevice {
        int max_shared_bytes = -1;
        bool prefers_shared = false;
        CUfunction function = nullptr;
    };

    void load_library() {
        const Driver& cuda = driver();
        CUlibrary library;
        CUkernel handle;
        cuda.check(cuda.cuLibraryLoadData(&library, cubin_.data(), nullptr, nullptr, 0, nullptr, nullptr, 0), "load",
                   name_);
        cuda.check(cuda.cuLibraryGetKernel(&handle, library, name_.c_str()), "find the entry point", name_);
        handle_ = handle;
        std::string().swap(cubin_);  // The driver has its own copy.
    }

    // Plans of one kernel use different amounts, so opt in to the most that any of them could.
    int allow_all_shared_memory(const Device& device) const {
        const Driver& cuda = driver();
        int static_bytes = 0;
        cuda.check(
            cuda.cuKernelGetAttribute(&static_bytes, CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, handle_, device.handle),
            "load", name_);
        const int dynamic_bytes = device.max_shared_bytes - static_bytes;
        set(CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, dynamic_bytes, device);
        return dynamic_bytes;
    }

    void set(CUfunction_attribute attribute, int value, const Device& device) const {
        driver().check(driver().cuKernelSetAttribute(attribute, value, handle_, device.handle), "configure", name_);
    }

    std::string cubin_;
    const std::string name_;
    std::mutex mutex_;
    CUkernel handle_ = nullptr;
    std::map<CUdevice, OnDevice> devices_;
};

}  // namespace deep_gemm
