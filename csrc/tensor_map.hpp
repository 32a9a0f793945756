// A TMA descriptor whose address, sizes and strides may come from the launch's arguments.
#pragma once

#include <cstring>
#include <initializer_list>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "arguments.hpp"
#include "driver.hpp"
#include "objects.hpp"

// After errors.hpp, which configures fmt.
#include <fmt/ranges.h>

namespace deep_gemm {

class TensorMap {
public:
    TensorMap(std::string name, const std::string& dtype, Value address, std::vector<Value> sizes,
              std::vector<Value> strides, std::vector<cuuint32_t> box, int swizzle, int l2_promotion)
        : name_(std::move(name)),
          address_(address),
          sizes_(std::move(sizes)),
          strides_(std::move(strides)),
          box_(std::move(box)) {
        if (sizes_.empty() || sizes_.size() > kMaxRank || box_.size() != sizes_.size() ||
            strides_.size() + 1 != sizes_.size()) {
            fail<std::invalid_argument>(
                "tensor map `{}` has {} sizes, {} strides and {} box sizes, but needs r, r - 1 and r, for r from 1 to "
                "5",
                name_, sizes_.size(), strides_.size(), box_.size());
        }
        dtype_ = choose<std::string_view, CUtensorMapDataType>("dtype", dtype,
                                                               {{"uint8", CU_TENSOR_MAP_DATA_TYPE_UINT8},
                                                                {"bfloat16", CU_TENSOR_MAP_DATA_TYPE_BFLOAT16},
                                                                {"float16", CU_TENSOR_MAP_DATA_TYPE_FLOAT16},
                                                                {"float32", CU_TENSOR_MAP_DATA_TYPE_FLOAT32}});
        swizzle_ = choose<int, CUtensorMapSwizzle>("swizzle", swizzle,
                                                   {{0, CU_TENSOR_MAP_SWIZZLE_NONE},
                                                    {32, CU_TENSOR_MAP_SWIZZLE_32B},
                                                    {64, CU_TENSOR_MAP_SWIZZLE_64B},
                                                    {128, CU_TENSOR_MAP_SWIZZLE_128B}});
        l2_promotion_ = choose<int, CUtensorMapL2promotion>("L2 promotion", l2_promotion,
                                                            {{0, CU_TENSOR_MAP_L2_PROMOTION_NONE},
                                                             {64, CU_TENSOR_MAP_L2_PROMOTION_L2_64B},
                                                             {128, CU_TENSOR_MAP_L2_PROMOTION_L2_128B},
                                                             {256, CU_TENSOR_MAP_L2_PROMOTION_L2_256B}});
    }

    // Needs a current context.
    void write(const Arguments& arguments, void* destination) {
        const View view = evaluate(arguments);
        const std::lock_guard lock(last_mutex_);
        if (!last_view_ || std::memcmp(&*last_view_, &view, sizeof(view)) != 0) {
            last_view_.reset();
            encode(view, arguments.kernel(), last_map_);
            last_view_ = view;
        }
        std::memcpy(destination, &last_map_, sizeof(last_map_));
    }

private:
    static constexpr size_t kMaxRank = 5;
    static constexpr int kAlignment = 16;

    // The part of a descriptor that can change between launches.
    struct View {
        cuuint64_t address;
        cuuint64_t sizes[kMaxRank];
        cuuint64_t strides[kMaxRank - 1];
    };

    View evaluate(const Arguments& arguments) const {
        View view{};
        view.address = arguments.integer(address_, name_);
        if (view.address % kAlignment != 0) {
            fail<InputError>("{}: `{}` starts at address {:#x}, but must start at a multiple of {} bytes",
                             arguments.kernel(), name_, view.address, kAlignment);
        }
        for (size_t i = 0; i < sizes_.size(); ++i) {
            view.sizes[i] = arguments.integer(sizes_[i], name_);
        }
        for (size_t i = 0; i < strides_.size(); ++i) {
            view.strides[i] = arguments.integer(strides_[i], name_);
            if (view.strides[i] % kAlignment != 0) {
                fail<InputError>("{}: `{}` has a stride of {} bytes, but needs a multiple of {}", arguments.kernel(),
                                 name_, view.strides[i], kAlignment);
            }
        }
        return view;
    }

    // The driver needs `map` aligned, and GCC does not align a returned value when it does not optimise.
    void encode(const View& view, std::string_view kernel, CUtensorMap& map) const {
        static constexpr cuuint32_t kEveryElement[kMaxRank] = {1, 1, 1, 1, 1};
        const CUresult result = driver().cuTensorMapEncodeTiled(
            &map, dtype_, static_cast<cuuint32_t>(sizes_.size()), reinterpret_cast<void*>(view.address), view.sizes,
            view.strides, box_.data(), kEveryElement, CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle_, l2_promotion_,
            CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
        if (result != CUDA_SUCCESS) {
            fail("{}: could not encode tensor map `{}` at {:#x} with sizes ({}), strides ({}) and box ({}): {}", kernel,
                 name_, view.address, fmt::join(view.sizes, view.sizes + sizes_.size(), ", "),
                 fmt::join(view.strides, view.strides + strides_.size(), ", "), fmt::join(box_, ", "),
                 driver().describe(result));
        }
    }

    template <typename Key, typename Choice>
    Choice choose(std::string_view what, Key key, std::initializer_list<std::pair<Key, Choice>> choices) const {
        for (const auto& [known, choice] : choices) {
            if (known == key) {
                return choice;
            }
        }
        fail<std::invalid_argument>("tensor map `{}` has the unknown {} {}", name_, what, key);
    }

    std::string name_;
    Value address_;
    std::vector<Value> sizes_;
    std::vector<Value> strides_;
    std::vector<cuuint32_t> box_;
    CUtensorMapDataType dtype_;
    CUtensorMapSwizzle swizzle_;
    CUtensorMapL2promotion l2_promotion_;
    Mutex last_mutex_;  // The last encoding is all of a plan that a launch changes.
    std::optional<View> last_view_;
    CUtensorMap last_map_{};
};

}  // namespace deep_gemm
