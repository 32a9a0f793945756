// Reads a torch tensor without linking torch, so that one build serves every version of it.
#pragma once

#include "errors.hpp"
#include "footprint.hpp"
#include "objects.hpp"

namespace deep_gemm {

struct Tensor {
    int64_t device;  // An index, or -1 for the CPU.
    int64_t dtype;   // Differs between dtypes.
    Footprint memory;
};

// The part of DLPack 1's C exchange API that we use. The header of an older torch lacks it.
namespace dlpack {

constexpr int32_t kCpu = 1;

struct Tensor {
    void* data;
    int32_t device_type, device_id, rank;
    uint8_t type_code, bits;
    uint16_t lanes;
    const int64_t *sizes, *strides;
    uint64_t byte_offset;
};

struct Api {
    uint32_t major_version, minor_version;
    void* unused[4];
    int (*borrow)(void* object, Tensor* tensor);  // May be null.
};

}  // namespace dlpack

class Torch {
public:
    Torch() {
        const py::object capsule = py::getattr(tensor_, "__dlpack_c_exchange_api__", py::none());
        if (PyCapsule_IsValid(capsule.ptr(), "dlpack_exchange_api")) {
            const auto* api = static_cast<dlpack::Api*>(PyCapsule_GetPointer(capsule.ptr(), "dlpack_exchange_api"));
            borrow_ = api->major_version == 1 ? api->borrow : nullptr;
        }
    }

    // Whether the tensor's values are those in its memory, and no subclass has a say in what becomes of them.
    bool is_plain(py::handle x) const {
        const py::handle type = py::type::handle_of(x);
        return (type.is(tensor_) || type.is(parameter_)) && is_neg_.call(x).ptr() == Py_False;
    }

    bool requires_grad(py::handle x) const { return requires_grad_.of(x).ptr() == Py_True; }

    py::object device(py::handle x) const { return device_.of(x); }

    // Python's attributes take several times as long as DLPack, so they serve only where that does not.
    void read(py::handle x, Tensor& tensor) const {
        if (!read_through_dlpack(x, tensor)) {
            read_attributes(x, tensor);
        }
    }

    // With no memory behind it, as on the meta device or after FSDP has freed it, a tensor's address is its offset.
    bool has_memory(py::handle x, const Footprint& memory) const {
        if (memory.address >> 40 != 0) {
            return true;
        }
        if (memory.empty()) {
            return is_meta_.of(x).ptr() == Py_False;
        }
        return memory.address != 0 && memory.address != as_integer(storage_offset_.call(x)) * memory.item_bytes;
    }

private:
    bool read_through_dlpack(py::handle x, Tensor& tensor) const {
        dlpack::Tensor view{};
        if (borrow_ == nullptr || borrow_(x.ptr(), &view) != 0 || view.strides == nullptr) {
            PyErr_Clear();
            return false;
        }
        Footprint& memory = tensor.memory;
        tensor.device = view.device_type == dlpack::kCpu ? -1 : view.device_id;
        tensor.dtype = view.lanes << 16 | view.bits << 8 | view.type_code;
        memory.address = reinterpret_cast<int64_t>(view.data) + view.byte_offset;
        memory.item_bytes = (view.bits * view.lanes + 7) / 8;
        memory.rank = checked_rank(view.rank);
        std::copy_n(view.sizes, memory.rank, memory.sizes);
        std::copy_n(view.strides, memory.rank, memory.strides);
        return true;
    }

    void read_attributes(py::handle x, Tensor& tensor) const {
        Footprint& memory = tensor.memory;
        memory.address = as_integer(data_ptr_.call(x));
        const py::object dtype = dtype_.of(x), sizes = shape_.of(x), strides = stride_.call(x);
        tensor.device = as_integer(get_device_.call(x));
        tensor.dtype = reinterpret_cast<int64_t>(dtype.ptr());  // torch has one object for each.
        memory.item_bytes = as_integer(itemsize_.of(dtype));
        memory.rank = checked_rank(PyTuple_GET_SIZE(sizes.ptr()));
        for (int axis = 0; axis < memory.rank; ++axis) {
            memory.sizes[axis] = as_integer(PyTuple_GET_ITEM(sizes.ptr(), axis));
            memory.strides[axis] = as_integer(PyTuple_GET_ITEM(strides.ptr(), axis));
        }
    }

    static int checked_rank(int64_t rank) {
        if (rank > Footprint::kMaxRank) {
            fail<InputError>("a tensor has {} dimensions, but deep_gemm takes at most {}", rank, Footprint::kMaxRank);
        }
        return static_cast<int>(rank);
    }

    py::object module_ = py::module_::import("torch");
    py::object tensor_ = module_.attr("Tensor"), parameter_ = module_.attr("nn").attr("Parameter");
    Member requires_grad_{tensor_, "requires_grad"}, is_neg_{tensor_, "is_neg"}, is_meta_{tensor_, "is_meta"};
    Member device_{tensor_, "device"}, get_device_{tensor_, "get_device"}, data_ptr_{tensor_, "data_ptr"};
    Member dtype_{tensor_, "dtype"}, shape_{tensor_, "shape"}, stride_{tensor_, "stride"};
    Member storage_offset_{tensor_, "storage_offset"}, itemsize_{module_.attr("dtype"), "itemsize"};
    decltype(dlpack::Api::borrow) borrow_ = nullptr;
};

}  // namespace deep_gemm
