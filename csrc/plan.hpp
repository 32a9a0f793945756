// A sequence of launches, with the names of their arguments and the scratch memory that they pass on to each other.
#pragma once

#include <algorithm>
#include <string>
#include <vector>

#include "launch.hpp"
#include "objects.hpp"

namespace deep_gemm {

class Plan {
public:
    // The index of a `Value` counts the scratch buffers, and then `names`. `allocate(bytes)` returns a tensor.
    Plan(std::vector<Launch> launches, const std::vector<std::string>& names, std::vector<Value> scratch_bytes,
         py::object allocate)
        : launches_(std::move(launches)), scratch_bytes_(std::move(scratch_bytes)), allocate_(std::move(allocate)) {
        if (const size_t count = scratch_bytes_.size() + names.size(); count > kMaxArguments) {
            fail<std::invalid_argument>("a plan has {} arguments, but may have {}", count, kMaxArguments);
        }
        for (const std::string& name : names) {
            names_.push_back(interned(name));
        }
    }

    // `find(name)` borrows an argument, or gives null.
    template <typename Find>
    void launch(CUstream stream, Find find) {
        PyObject* items[kMaxArguments];
        std::fill_n(items, scratch_bytes_.size(), Py_None);
        for (size_t i = 0; i < names_.size(); ++i) {
            if (!(items[scratch_bytes_.size() + i] = find(names_[i].ptr()))) {
                fail<py::type_error>("launch: the argument `{}` is missing", names_[i].cast<std::string>());
            }
        }
        // torch gives freed memory only to later work on the same stream, so it need not outlive this function.
        const std::vector<py::object> scratch = allocate_scratch(items);
        for (Launch& launch : launches_) {
            launch.queue(stream, items);
        }
    }

private:
    static constexpr size_t kMaxArguments = 64;
    static constexpr int64_t kScratchAlignment = 256;

    // Puts the buffers' addresses first in `items`, and returns the objects that must live while those are used.
    std::vector<py::object> allocate_scratch(PyObject** items) const {
        if (scratch_bytes_.empty()) {
            return {};
        }
        const auto aligned = [](int64_t bytes) { return (bytes + kScratchAlignment - 1) & -kScratchAlignment; };
        int64_t offsets[kMaxArguments + 1] = {};
        for (size_t i = 0; i < scratch_bytes_.size(); ++i) {
            const int64_t bytes = Arguments("launch", items).integer(scratch_bytes_[i], "scratch", 0, 1ll << 56);
            offsets[i + 1] = offsets[i] + aligned(bytes);
        }
        std::vector<py::object> objects;
        objects.reserve(1 + scratch_bytes_.size());
        const py::int_ total(offsets[scratch_bytes_.size()] + kScratchAlignment);
        PyObject* const buffer = objects.emplace_back(owned(PyObject_CallOneArg(allocate_.ptr(), total.ptr()))).ptr();
        const int64_t start = aligned(as_integer(owned(PyObject_CallMethodNoArgs(buffer, data_ptr_.ptr()))));
        for (size_t i = 0; i < scratch_bytes_.size(); ++i) {
            items[i] = objects.emplace_back(py::int_(start + offsets[i])).ptr();
        }
        return objects;
    }

    std::vector<Launch> launches_;
    std::vector<py::object> names_;
    std::vector<Value> scratch_bytes_;
    py::object allocate_;
    py::object data_ptr_ = interned("data_ptr");
};

}  // namespace deep_gemm
