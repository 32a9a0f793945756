// One kernel launch, with everything decided but its stream and arguments.
#pragma once

#include <array>
#include <string>

#include "kernel.hpp"
#include "parameters.hpp"

namespace deep_gemm {

class Launch {
public:
    Launch(Kernel& kernel, int device, Parameters parameters, std::array<Value, 3> grid, unsigned threads,
           int shared_bytes, unsigned cluster, bool pdl)
        : name_(kernel.name()),
          parameters_(std::move(parameters)),
          grid_(grid),
          threads_(threads),
          shared_bytes_(shared_bytes),
          cluster_(cluster),
          pdl_(pdl) {
        const pybind11::gil_scoped_release unlocked;  // Loading can wait for the GPU.
        kernel_ = kernel.load(device, shared_bytes);
    }

    void queue(CUstream stream, PyObject* const* items) {
        const Arguments arguments(name_, items);
        const auto x = static_cast<unsigned>(arguments.integer(grid_[0], "grid.x", 0, INT32_MAX));
        const auto y = static_cast<unsigned>(arguments.integer(grid_[1], "grid.y", 0, UINT16_MAX));
        const auto z = static_cast<unsigned>(arguments.integer(grid_[2], "grid.z", 0, UINT16_MAX));
        if (x == 0 || y == 0 || z == 0) {
            return;
        }

        const DeviceGuard guard(kernel_.device);
        alignas(CUtensorMap) char block[Parameters::kMaxBytes];
        parameters_.write(arguments, block);

        CUlaunchAttribute attributes[2];
        CUlaunchConfig config{x, y, z, threads_, 1, 1, shared_bytes_, stream, attributes, 0};
        if (cluster_ != 1) {
            attributes[config.numAttrs++] = cluster_attribute();
        }
        if (pdl_) {
            attributes[config.numAttrs++] = pdl_attribute();
        }

        void* pointers[] = {block};
        CUresult result;
        Py_BEGIN_ALLOW_THREADS;  // The driver blocks while the stream's queue is full.
        result = driver().cuLaunchKernelEx(&config, function(guard), pointers, nullptr);
        Py_END_ALLOW_THREADS;
        if (result != CUDA_SUCCESS) {
            fail("could not launch {} with grid ({}, {}, {}), clusters of {}, {} threads and {} shared bytes: {}",
                 name_, x, y, z, cluster_, threads_, shared_bytes_, driver().describe(result));
        }
    }

private:
    CUfunction function(const DeviceGuard& guard) const {
        return guard.in_primary_context() ? kernel_.primary_context : reinterpret_cast<CUfunction>(kernel_.any_context);
    }

    CUlaunchAttribute cluster_attribute() const {
        CUlaunchAttribute attribute{};
        attribute.id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION;
        attribute.value.clusterDim = {cluster_, 1, 1};
        return attribute;
    }

    static CUlaunchAttribute pdl_attribute() {
        CUlaunchAttribute attribute{};
        attribute.id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
        attribute.value.programmaticStreamSerializationAllowed = 1;
        return attribute;
    }

    std::string name_;
    LoadedKernel kernel_{};
    Parameters parameters_;
    std::array<Value, 3> grid_;
    unsigned threads_;
    unsigned shared_bytes_;
    unsigned cluster_;
    bool pdl_;
};

}  // namespace deep_gemm
