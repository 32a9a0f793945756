// A stand-in for libcuda.so.1 with two H100s. It runs nothing: it enforces the rules that cuda.h documents, and logs
// each call of note as a line of JSON. It spells out the ABI itself, so a host compiler is all it needs.
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <cstring>
#include <deque>
#include <mutex>
#include <sstream>
#include <string>
#include <utility>
#include <vector>

namespace {

enum Result {
    kSuccess = 0,
    kInvalidValue = 1,
    kNotInitialized = 3,
    kInvalidDevice = 101,
    kInvalidImage = 200,
    kInvalidContext = 201,
    kInvalidHandle = 400,
    kNotFound = 500,
    kCaptureUnsupported = 900,
    kInvalidClusterSize = 912,
};
enum { kDeviceMaxSharedOptIn = 97, kStaticShared = 1, kMaxDynamicShared = 8, kCarveout = 9 };
enum { kClusterDimension = 4, kProgrammaticSerialization = 6, kCaptureRelaxed = 2, kSmResource = 1 };
constexpr int kDevices = 2, kOptInBytes = 227 * 1024, kSharedBytesPerSm = 228 * 1024, kDefaultBytes = 48 * 1024;

struct Context {
    int device;
    unsigned green_sms = 0;  // 0 unless it is a green context.
};

// Either handle that a launch accepts: a CUfunction belongs to one context, and a CUkernel to none.
struct Handle {
    struct Kernel* kernel;
    Context* context;
};

struct Kernel {
    std::string name;
    int parameter_bytes = 0, static_bytes = 0, tag = 0;
    int max_dynamic_bytes[kDevices] = {}, carveout[kDevices] = {-1, -1};
};

struct LaunchAttribute {
    int id;
    alignas(8) unsigned value[16];
};

struct LaunchConfig {
    unsigned grid[3], block[3], shared_bytes;
    uintptr_t stream;
    LaunchAttribute* attributes;
    unsigned attribute_count;
};

// What we put in the 128 opaque bytes of a descriptor.
struct TensorMap {
    uint64_t address, sizes[5], strides[4];
    uint32_t box[5], rank, dtype, swizzle, l2_promotion, spare[3];
};
static_assert(sizeof(TensorMap) == 128);

std::mutex mutex;
std::string events;
std::deque<Kernel> kernels;
std::deque<Handle> handles;
Context contexts[] = {{0}, {1}, {0}, {0, 24}};  // The primary ones, then two more on the first device.
constexpr uintptr_t kGreenStream = 0x7000'0000'6EE0;
std::atomic<pid_t> initialised_by{0};
std::atomic<bool> capturing{false}, logging{true};
thread_local std::vector<Context*> stack;
thread_local int capture_mode = 0;

Context* current() { return stack.empty() ? nullptr : stack.back(); }

// Every stream but the green one passes for a stream of the current context.
Context* owner(uintptr_t stream) { return stream == kGreenStream ? &contexts[3] : current(); }

template <typename... Parts>
void record(const Parts&... parts) {
    if (!logging) return;
    std::ostringstream line;
    (line << ... << parts) << '\n';
    const std::lock_guard lock(mutex);
    events += line.str();
}

Handle* new_handle(Kernel* kernel, Context* context) {
    const std::lock_guard lock(mutex);
    return &handles.emplace_back(Handle{kernel, context});
}

const unsigned* find_attribute(const LaunchConfig& config, int id) {
    for (unsigned i = 0; i < config.attribute_count; ++i) {
        if (config.attributes[i].id == id) return config.attributes[i].value;
    }
    return nullptr;
}

}  // namespace

#define REQUIRE(rule, error)                                         \
    if (!(rule)) {                                                   \
        record(R"({"event": "refusal", "rule": ")", #rule, R"("})"); \
        return error;                                                \
    }
#define REQUIRE_LOADING_ALLOWED() REQUIRE(!capturing || capture_mode == kCaptureRelaxed, kCaptureUnsupported)

static int check_config(const LaunchConfig& config, const Handle& handle) {
    REQUIRE(current() != nullptr, kInvalidContext);
    REQUIRE(handle.context == nullptr || handle.context == current(), kInvalidHandle);
    const auto [x, y, z] = config.grid;
    REQUIRE(x >= 1 && x <= INT32_MAX && y >= 1 && y <= 65535 && z >= 1 && z <= 65535, kInvalidValue);
    const uint64_t threads = uint64_t{config.block[0]} * config.block[1] * config.block[2];
    REQUIRE(threads >= 1 && threads <= 1024, kInvalidValue);
    const unsigned opted_in_bytes = handle.kernel->max_dynamic_bytes[current()->device];
    REQUIRE(config.shared_bytes <= opted_in_bytes, kInvalidValue);
    if (const unsigned* cluster = find_attribute(config, kClusterDimension)) {
        const uint64_t cluster_size = uint64_t{cluster[0]} * cluster[1] * cluster[2];
        REQUIRE(cluster_size >= 1 && cluster_size <= (owner(config.stream)->green_sms ? 2 : 8), kInvalidClusterSize);
        REQUIRE(x % cluster[0] == 0 && y % cluster[1] == 0 && z % cluster[2] == 0, kInvalidClusterSize);
    }
    return kSuccess;
}

extern "C" {

// For tests.

const char* stub_take_events() {
    thread_local std::string taken;
    const std::lock_guard lock(mutex);
    taken = std::exchange(events, {});
    return taken.c_str();
}
int stub_is_initialised() { return initialised_by != 0; }
void stub_set_capturing(int flag) { capturing = flag; }
void stub_set_logging(int flag) { logging = flag; }
void stub_set_context(int index) { stack.assign(index >= 0, &contexts[std::max(index, 0)]); }
int stub_get_context() { return current() ? current() - contexts : -1; }

// Errors, devices and contexts.

int cuInit(unsigned) {
    pid_t first = 0;
    initialised_by.compare_exchange_strong(first, getpid());
    REQUIRE(initialised_by == getpid(), kNotInitialized);
    return kSuccess;
}

int cuGetErrorName(int error, const char** name) {
    *name = error == kInvalidValue         ? "CUDA_ERROR_INVALID_VALUE"
            : error == kInvalidDevice      ? "CUDA_ERROR_INVALID_DEVICE"
            : error == kInvalidImage       ? "CUDA_ERROR_INVALID_IMAGE"
            : error == kNotFound           ? "CUDA_ERROR_NOT_FOUND"
            : error == kInvalidClusterSize ? "CUDA_ERROR_INVALID_CLUSTER_SIZE"
                                           : nullptr;
    return *name ? kSuccess : kInvalidValue;
}

int cuGetErrorString(int, const char** meaning) {
    *meaning = "refused by the stub driver";
    return kSuccess;
}

int cuDeviceGet(int* device, int ordinal) {
    REQUIRE(initialised_by == getpid(), kNotInitialized);
    REQUIRE(ordinal >= -1 && ordinal < kDevices, kInvalidDevice);
    *device = std::max(ordinal, 0);  // CPU tensors, which tests pass for GPU ones, are on device -1.
    return kSuccess;
}

int cuDeviceGetAttribute(int* value, int attribute, int) {
    REQUIRE(attribute == kDeviceMaxSharedOptIn, kInvalidValue);
    *value = kOptInBytes;
    return kSuccess;
}

int cuDevicePrimaryCtxRetain(Context** context, int device) {
    *context = &contexts[device];
    return kSuccess;
}

int cuCtxGetCurrent(Context** context) {
    *context = current();
    return kSuccess;
}

int cuCtxGetDevice(int* device) {
    REQUIRE(current() != nullptr, kInvalidContext);
    *device = current()->device;
    return kSuccess;
}

int cuCtxPushCurrent_v2(Context* context) {
    stack.push_back(context);
    return kSuccess;
}

int cuCtxPopCurrent_v2(Context** context) {
    REQUIRE(current() != nullptr, kInvalidContext);
    *context = current();
    stack.pop_back();
    return kSuccess;
}

int cuStreamGetCtx(uintptr_t stream, Context** context) {
    REQUIRE(owner(stream) != nullptr, kInvalidContext);
    *context = owner(stream);
    return kSuccess;
}

int cuStreamGetGreenCtx(uintptr_t stream, Context** green) {
    REQUIRE(owner(stream) != nullptr, kInvalidContext);
    *green = owner(stream)->green_sms ? owner(stream) : nullptr;
    return kSuccess;
}

int cuGreenCtxGetDevResource(Context* green, unsigned* resource, int type) {
    REQUIRE(green->green_sms != 0 && type == kSmResource, kInvalidValue);
    std::fill_n(resource, 144 / 4, 0);
    resource[0] = type;
    resource[96 / 4] = green->green_sms;
    return kSuccess;
}

int cuThreadExchangeStreamCaptureMode(int* mode) {
    std::swap(*mode, capture_mode);
    return kSuccess;
}

// Kernels. An image is the text "stub NAME PARAMETER_BYTES STATIC_SHARED_BYTES TAG"; launches are logged with the tag.

int cuLibraryLoadData(Kernel** library, const char* image, void*, void*, unsigned, void*, void*, unsigned) {
    REQUIRE_LOADING_ALLOWED();
    Kernel kernel;
    std::string magic;
    std::istringstream fields(image);
    const bool is_image =
        fields >> magic >> kernel.name >> kernel.parameter_bytes >> kernel.static_bytes >> kernel.tag &&
        magic == "stub";
    REQUIRE(is_image, kInvalidImage);
    std::fill_n(kernel.max_dynamic_bytes, kDevices, kDefaultBytes - kernel.static_bytes);
    record(R"({"event": "load", "name": ")", kernel.name, R"("})");
    const std::lock_guard lock(mutex);
    *library = &kernels.emplace_back(kernel);
    return kSuccess;
}

int cuLibraryGetKernel(Handle** handle, Kernel* library, const char* name) {
    REQUIRE(library->name == name, kNotFound);
    *handle = new_handle(library, nullptr);
    return kSuccess;
}

int cuKernelGetFunction(Handle** function, Handle* handle) {
    REQUIRE_LOADING_ALLOWED();
    REQUIRE(current() != nullptr, kInvalidContext);
    *function = new_handle(handle->kernel, current());
    return kSuccess;
}

int cuKernelGetAttribute(int* value, int attribute, Handle* handle, int) {
    REQUIRE(attribute == kStaticShared, kInvalidValue);
    *value = handle->kernel->static_bytes;
    return kSuccess;
}

int cuKernelSetAttribute(int attribute, int value, Handle* handle, int device) {
    Kernel& kernel = *handle->kernel;
    if (attribute == kMaxDynamicShared) {
        REQUIRE(value >= 0 && value + kernel.static_bytes <= kOptInBytes, kInvalidValue);
        kernel.max_dynamic_bytes[device] = value;
    } else {
        REQUIRE(attribute == kCarveout && value >= -1 && value <= 100, kInvalidValue);
        kernel.carveout[device] = value;
    }
    return kSuccess;
}

int cuTensorMapEncodeTiled(TensorMap* map, uint32_t dtype, uint32_t rank, uint64_t address, const uint64_t* sizes,
                           const uint64_t* strides, const uint32_t* box, const uint32_t* steps, int interleave,
                           uint32_t swizzle, uint32_t l2_promotion, int fill) {
    static constexpr uint32_t kElementBytes[] = {1, 2, 4, 4, 8, 8, 2, 4, 8, 2};
    REQUIRE(current() != nullptr, kInvalidContext);
    REQUIRE(reinterpret_cast<uintptr_t>(map) % 64 == 0, kInvalidValue);
    REQUIRE(dtype < std::size(kElementBytes) && swizzle <= 3 && l2_promotion <= 3, kInvalidValue);
    REQUIRE(interleave == 0 && fill == 0, kInvalidValue);  // All that we model.
    REQUIRE(rank >= 1 && rank <= 5, kInvalidValue);
    REQUIRE(address != 0 && address % 16 == 0, kInvalidValue);
    *map = {address, {}, {}, {}, rank, dtype, swizzle, l2_promotion, {}};
    uint64_t box_bytes = kElementBytes[dtype];
    for (uint32_t i = 0; i < rank; ++i) {
        REQUIRE(sizes[i] >= 1 && sizes[i] <= 1ull << 32, kInvalidValue);
        REQUIRE(box[i] >= 1 && box[i] <= 256, kInvalidValue);
        REQUIRE(steps[i] >= 1 && steps[i] <= 8, kInvalidValue);
        map->sizes[i] = sizes[i];
        map->box[i] = box[i];
        box_bytes *= box[i];
    }
    for (uint32_t i = 0; i + 1 < rank; ++i) {
        REQUIRE(strides[i] % 16 == 0 && strides[i] < 1ull << 40, kInvalidValue);
        map->strides[i] = strides[i];
    }
    const uint32_t inner_box_bytes = box[0] * kElementBytes[dtype];
    REQUIRE(inner_box_bytes % 16 == 0, kInvalidValue);
    REQUIRE(swizzle == 0 || inner_box_bytes <= 16u << swizzle, kInvalidValue);
    REQUIRE(box_bytes <= kSharedBytesPerSm, kInvalidValue);
    record(R"({"event": "encode"})");
    return kSuccess;
}

int cuLaunchKernelEx(const LaunchConfig* config, Handle* handle, void** parameters, void** extra) {
    if (const int error = check_config(*config, *handle)) return error;
    REQUIRE(parameters != nullptr && extra == nullptr, kInvalidValue);
    if (!logging) return kSuccess;
    const Kernel& kernel = *handle->kernel;
    std::string hex;
    for (int i = 0; i < kernel.parameter_bytes; ++i) {
        const uint8_t byte = static_cast<const uint8_t*>(parameters[0])[i];
        hex += {"0123456789abcdef"[byte / 16], "0123456789abcdef"[byte % 16]};
    }
    const unsigned* cluster = find_attribute(*config, kClusterDimension);
    const unsigned* pdl = find_attribute(*config, kProgrammaticSerialization);
    const int device = current()->device;
    // clang-format off
    record(R"({"event": "launch", "name": ")", kernel.name,
           R"(", "tag": )", kernel.tag,
           R"(, "device": )", device,
           R"(, "context": )", stub_get_context(),
           R"(, "stream": )", config->stream,
           R"(, "grid": [)", config->grid[0], ", ", config->grid[1], ", ", config->grid[2],
           R"(], "threads": )", config->block[0],
           R"(, "shared_bytes": )", config->shared_bytes,
           R"(, "carveout": )", kernel.carveout[device],
           R"(, "cluster": )", cluster ? cluster[0] : 1,
           R"(, "pdl": )", pdl && *pdl ? "true" : "false",
           R"(, "attribute_count": )", config->attribute_count,
           R"(, "block": ")", hex, R"("})");
    // clang-format on
    return kSuccess;
}

}  // extern "C"
