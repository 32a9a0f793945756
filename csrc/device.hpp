// Devices, and the per-thread driver state that we change for a scope and then put back.
#pragma once

#include <map>
#include <mutex>

#include "driver.hpp"

namespace deep_gemm {

struct Device {
    CUdevice handle;
    CUcontext primary_context;  // The one torch uses. Never released, since our kernels live in it.
    int max_shared_bytes;       // Per block, static and dynamic together.

    static Device get(int ordinal) {
        static std::mutex mutex;
        static std::map<int, Device> known;
        const std::lock_guard lock(mutex);
        const auto found = known.find(ordinal);
        return found != known.end() ? found->second : known[ordinal] = open(ordinal);
    }

private:
    static Device open(int ordinal) {
        const Driver& cuda = driver();
        const std::string name = fmt::format("CUDA device {}", ordinal);
        Device device{};
        cuda.check(cuda.cuDeviceGet(&device.handle, ordinal), "find", name);
        cuda.check(cuda.cuDeviceGetAttribute(&device.max_shared_bytes,
                                             CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, device.handle),
                   "query", name);
        cuda.check(cuda.cuDevicePrimaryCtxRetain(&device.primary_context, device.handle), "open", name);
        return device;
    }
};

// Makes a device current: a new thread has no context, and the caller's may be on another device.
class DeviceGuard {
public:
    explicit DeviceGuard(const Device& device) {
        const Driver& cuda = driver();
        CUcontext current = nullptr;
        cuda.check(cuda.cuCtxGetCurrent(&current), "get", "the current CUDA context");
        if (current == device.primary_context) {
            return;
        }
        // A context that the caller chose on this very device, such as a green context, owns the stream: keep it.
        CUdevice handle;
        if (current != nullptr && cuda.cuCtxGetDevice(&handle) == CUDA_SUCCESS && handle == device.handle) {
            in_primary_context_ = false;
            return;
        }
        cuda.check(cuda.cuCtxPushCurrent(device.primary_context), "enter", "the device's CUDA context");
        pushed_ = true;
    }

    ~DeviceGuard() {
        if (pushed_) {
            CUcontext popped;
            driver().cuCtxPopCurrent(&popped);
        }
    }

    DeviceGuard(const DeviceGuard&) = delete;
    DeviceGuard& operator=(const DeviceGuard&) = delete;

    bool in_primary_context() const { return in_primary_context_; }

private:
    bool pushed_ = false;
    bool in_primary_context_ = true;
};

// The SMs of the green context that runs the work of `stream`, or 0 if no green context does.
inline int green_context_sms(int ordinal, CUstream stream) {
    const Driver& cuda = driver();
    const Device device = Device::get(ordinal);
    const DeviceGuard guard(device);  // The null stream belongs to whichever context is current.
    CUcontext owner = nullptr;
    if (cuda.cuStreamGetCtx(stream, &owner) == CUDA_SUCCESS && owner == device.primary_context) {
        return 0;
    }
    void* green = nullptr;
    if (!cuda.cuStreamGetGreenCtx || cuda.cuStreamGetGreenCtx(stream, &green) != CUDA_SUCCESS || green == nullptr) {
        return 0;
    }
    SmResource resource{};
    cuda.check(cuda.cuGreenCtxGetDevResource(green, &resource, SmResource::kType), "query", "the green context");
    return static_cast<int>(resource.sm_count);
}

// Loading code may allocate, which would spoil a graph capture under way on any thread unless we declare it harmless.
class RelaxedCapture {
public:
    RelaxedCapture() { driver().check(exchange(), "relax", "the stream capture mode"); }
    ~RelaxedCapture() { exchange(); }

    RelaxedCapture(const RelaxedCapture&) = delete;
    RelaxedCapture& operator=(const RelaxedCapture&) = delete;

private:
    CUresult exchange() { return driver().cuThreadExchangeStreamCaptureMode(&other_mode_); }

    CUstreamCaptureMode other_mode_ = CU_STREAM_CAPTURE_MODE_RELAXED;
};

}  // namespace deep_gemm
