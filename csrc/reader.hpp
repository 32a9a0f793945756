// Reads the arguments of an operation in one pass: what selects its plan, and what that plan takes at launch.
#pragma once

#include <utility>
#include <vector>

#include "tensor.hpp"

namespace deep_gemm {

// `deep_gemm.runtime.reader.Role`, field for field.
struct Role {
    enum Kind { kOption, kNumber, kTensor, kOptionalTensor };

    py::object name;
    Kind kind;
    bool written;
    int may_be;                                           // An output that this input may be identical to, or -1.
    int row_axis;                                         // Counts from the end. 0 if no axis has M rows.
    std::vector<std::pair<int, py::object>> any_strides;  // Axes, counted from the end, and their arguments' names.
};

class Reader {
public:
    using Overlaps = std::vector<std::pair<size_t, size_t>>;

    explicit Reader(std::vector<Role> roles) : roles_(std::move(roles)) {
        if (roles_.empty() || roles_.size() > kMaxRoles || roles_[0].kind != Role::kTensor) {
            fail<std::invalid_argument>("an operation needs a tensor first, and at most {} parameters", kMaxRoles);
        }
    }

    // `(signature, device, device index, launch arguments)`, or None if a launch could not use the tensors as they are.
    py::object read(PyObject* arguments, bool refuse_gradients) const {
        Tensors tensors;
        if (!read_tensors(arguments, refuse_gradients, tensors) || !find_overlaps(tensors).empty()) {
            return py::none();
        }
        const py::dict values;
        const py::object signature = with_options(layouts(tensors, values), arguments, values);
        const py::object device = torch_.device(PyTuple_GET_ITEM(arguments, 0)), index = py::int_(tensors.at[0].device);
        return owned(PyTuple_Pack(4, signature.ptr(), device.ptr(), index.ptr(), values.ptr()));
    }

    // Pairs of positions: an output, and a tensor that may share memory with it, which can be that output itself.
    Overlaps overlaps(py::tuple arguments) const {
        Tensors tensors;
        if (!read_tensors(arguments.ptr(), false, tensors)) {
            fail<InputError>("deep_gemm cannot take the address of one of these tensors");
        }
        return find_overlaps(tensors);
    }

private:
    static constexpr size_t kMaxRoles = 24;

    struct Tensors {
        bool present[kMaxRoles] = {};
        Tensor at[kMaxRoles];
    };

    bool read_tensors(PyObject* arguments, bool refuse_gradients, Tensors& tensors) const try {
        if (!PyTuple_Check(arguments) || static_cast<size_t>(PyTuple_GET_SIZE(arguments)) != roles_.size()) {
            fail<py::type_error>("this operation takes a tuple of {} arguments", roles_.size());
        }
        for (size_t i = 0; i < roles_.size(); ++i) {
            const py::handle x = PyTuple_GET_ITEM(arguments, i);
            if (roles_[i].kind < Role::kTensor || (roles_[i].kind == Role::kOptionalTensor && x.is_none())) {
                continue;
            }
            if (!torch_.is_plain(x) || (refuse_gradients && torch_.requires_grad(x))) {
                return false;
            }
            torch_.read(x, tensors.at[i]);
            if (tensors.at[i].device != tensors.at[0].device || !torch_.has_memory(x, tensors.at[i].memory)) {
                return false;
            }
            tensors.present[i] = true;
        }
        return true;
    } catch (const py::error_already_set& error) {
        if (error.matches(PyExc_RuntimeError)) {
            return false;  // Sparse, nested and wrapped tensors have no address or no shape to give.
        }
        throw;
    }

    bool is_in_place(const Tensors& tensors, size_t input) const {
        const int output = roles_[input].may_be;
        return output >= 0 && tensors.present[output] && tensors.at[input].memory == tensors.at[output].memory;
    }

    Overlaps find_overlaps(const Tensors& tensors) const {
        Overlaps found;
        for (size_t output = 0; output < roles_.size(); ++output) {
            if (!roles_[output].written || !tensors.present[output]) {
                continue;
            }
            const Footprint& memory = tensors.at[output].memory;
            for (size_t other = 0; other < roles_.size(); ++other) {
                if (tensors.present[other] &&
                    (other == output ? memory.overlaps_itself() : memory.overlaps(tensors.at[other].memory)) &&
                    !(roles_[other].may_be == static_cast<int>(output) && is_in_place(tensors, other))) {
                    found.emplace_back(output, other);
                }
            }
        }
        return found;
    }

    // Puts in `values` what may change between the calls of one plan, and returns all else that the tensors have.
    py::bytes layouts(const Tensors& tensors, const py::dict& values) const {
        constexpr int64_t kVaries = -1;
        int64_t words[kMaxRoles * (2 + 2 * Footprint::kMaxRank)], *word = words, m = -1;
        for (size_t i = 0; i < roles_.size(); ++i) {
            if (!tensors.present[i]) {
                continue;
            }
            const Role& role = roles_[i];
            const Footprint& memory = tensors.at[i].memory;
            set(values, role.name, py::int_(memory.address));
            *word++ = tensors.at[i].dtype;
            *word++ = i << 16 | memory.rank << 8 | is_in_place(tensors, i) << 4 | (memory.address & 15);
            int64_t* const sizes_end = std::copy_n(memory.sizes, memory.rank, word);
            word = std::copy_n(memory.strides, memory.rank, sizes_end);
            if (role.row_axis != 0 && -role.row_axis <= memory.rank) {
                int64_t& rows = sizes_end[role.row_axis];
                if (m < 0) {
                    set(values, m_name_, py::int_(m = rows));
                }
                if (rows == m && m > 1) {  // Checks pass no rows, or one row, at strides that would not do for more.
                    rows = kVaries;
                }
            }
            for (const auto& [axis, name] : role.any_strides) {
                if (-axis <= memory.rank) {
                    set(values, name, py::int_(std::exchange(word[axis], kVaries)));
                }
            }
        }
        if (m < 0 && roles_[0].row_axis != 0) {  // The checks will refuse these tensors.
            set(values, m_name_, py::int_(0));
        }
        return {reinterpret_cast<const char*>(words), (word - words) * sizeof(*word)};
    }

    // Returns `layouts` and the options as a tuple, and puts the numbers in `values`.
    py::object with_options(py::object layouts, PyObject* arguments, const py::dict& values) const {
        const auto is_option = [](const Role& role) { return role.kind == Role::kOption; };
        py::object signature = owned(PyTuple_New(1 + std::count_if(roles_.begin(), roles_.end(), is_option)));
        PyTuple_SET_ITEM(signature.ptr(), 0, layouts.release().ptr());
        for (size_t i = 0, next = 1; i < roles_.size(); ++i) {
            const py::handle argument = PyTuple_GET_ITEM(arguments, i);
            if (is_option(roles_[i])) {
                PyTuple_SET_ITEM(signature.ptr(), next++, argument.inc_ref().ptr());
            } else if (roles_[i].kind == Role::kNumber) {
                set(values, roles_[i].name, argument);
            }
        }
        return signature;
    }

    static void set(const py::dict& values, py::handle name, py::handle value) {
        if (PyDict_SetItem(values.ptr(), name.ptr(), value.ptr()) != 0) {
            throw py::error_already_set();
        }
    }

    std::vector<Role> roles_;
    Torch torch_;
    py::object m_name_ = interned("m");
};

}  // namespace deep_gemm
