// A kernel's parameter block: constant bytes, and the fields that each launch fills in.
#pragma once

#include <cstring>
#include <string>
#include <vector>

#include "arguments.hpp"
#include "tensor_map.hpp"

namespace deep_gemm {

class Parameters {
public:
    static constexpr size_t kMaxBytes = 4096;

    explicit Parameters(std::string constants) : constants_(std::move(constants)) {
        if (constants_.size() > kMaxBytes) {
            fail<std::invalid_argument>("a parameter block has {} bytes, but may have {}", constants_.size(),
                                        kMaxBytes);
        }
    }

    void add_int32(std::string name, size_t offset, Value value) {
        int32s_.push_back({std::move(name), checked(offset, sizeof(int32_t)), value});
    }

    void add_int64(std::string name, size_t offset, Value value) {
        int64s_.push_back({std::move(name), checked(offset, sizeof(int64_t)), value});
    }

    void add_float32(std::string name, size_t offset, Value value) {
        if (value.index < 0 || value.times != 1 || value.per != 1 || value.multiple_of != 1) {
            fail<std::invalid_argument>("`{}` is a float, so it can only take an argument as it is", name);
        }
        float32s_.push_back({std::move(name), checked(offset, sizeof(float)), value});
    }

    void add_tensor_map(size_t offset, TensorMap map) {
        tensor_maps_.emplace_back(checked(offset, sizeof(CUtensorMap)), std::move(map));
    }

    // `block` has room for `kMaxBytes`.
    void write(const Arguments& arguments, char* block) {
        std::memcpy(block, constants_.data(), constants_.size());
        for (const auto& [name, offset, value] : int32s_) {
            store(block + offset, static_cast<int32_t>(arguments.integer(value, name, INT32_MIN, INT32_MAX)));
        }
        for (const auto& [name, offset, value] : int64s_) {
            store(block + offset, arguments.integer(value, name));
        }
        for (const auto& [name, offset, value] : float32s_) {
            store(block + offset, arguments.real(value.index, name));
        }
        for (auto& [offset, map] : tensor_maps_) {
            map.write(arguments, block + offset);
        }
    }

private:
    struct Field {
        std::string name;
        size_t offset;
        Value value;
    };

    template <typename T>
    static void store(char* destination, T value) {
        std::memcpy(destination, &value, sizeof(value));
    }

    size_t checked(size_t offset, size_t size) const {
        if (size > constants_.size() || offset > constants_.size() - size) {
            fail<std::invalid_argument>("{} bytes at offset {} lie outside a parameter block of {}", size, offset,
                                        constants_.size());
        }
        return offset;
    }

    std::string constants_;
    std::vector<Field> int32s_;
    std::vector<Field> int64s_;
    std::vector<Field> float32s_;
    std::vector<std::pair<size_t, TensorMap>> tensor_maps_;
};

}  // namespace deep_gemm
