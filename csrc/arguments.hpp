// The numbers that a launch is given, and the values that a plan derives from them.
#pragma once

#include <pybind11/pybind11.h>

#include <cstdint>
#include <limits>
#include <string_view>

#include "errors.hpp"

namespace deep_gemm {

// `ceil(arguments[index] / per) * times`, where the argument must be a multiple of `multiple_of`.
// With a negative index it is the constant `times`.
struct Value {
    int index;
    int64_t times;
    int64_t per;
    int64_t multiple_of;
};

// Borrows a call's objects, in the order of its plan's names.
class Arguments {
public:
    Arguments(std::string_view kernel, PyObject* const* items) : kernel_(kernel), items_(items) {}

    std::string_view kernel() const { return kernel_; }

    // `what` names the value in errors.
    int64_t integer(const Value& value, std::string_view what, int64_t low = std::numeric_limits<int64_t>::min(),
                    int64_t high = std::numeric_limits<int64_t>::max()) const {
        const int64_t result = value.index < 0 ? value.times : derive(value, what);
        if (result < low || result > high) {
            fail<InputError>("{}: `{}` is {}, but must be from {} to {}", kernel_, what, result, low, high);
        }
        return result;
    }

    float real(int index, std::string_view what) const {
        PyObject* item = items_[index];
        const double result = PyFloat_AsDouble(item);
        if (result == -1 && PyErr_Occurred()) {
            explain(item, what, "a float");
        }
        return static_cast<float>(result);
    }

private:
    int64_t derive(const Value& value, std::string_view what) const {
        PyObject* item = items_[value.index];
        int64_t result = PyLong_AsLong(item);
        if (result == -1 && PyErr_Occurred()) {
            explain(item, what, "an integer");
        }
        if (value.multiple_of != 1 && result % value.multiple_of != 0) {
            fail<InputError>("{}: `{}` is {:#x}, but must be a multiple of {}", kernel_, what, result,
                             value.multiple_of);
        }
        if (value.per != 1) {
            result = result / value.per + (result % value.per > 0);
        }
        if (__builtin_mul_overflow(result, value.times, &result)) {
            fail<InputError>("{}: `{}` does not fit in 64 bits", kernel_, what);
        }
        return result;
    }

    // Replaces the pending Python error with one that names the value.
    [[noreturn]] void explain(PyObject* item, std::string_view what, std::string_view expected) const {
        pybind11::error_already_set error;
        if (error.matches(PyExc_OverflowError)) {
            fail<InputError>("{}: `{}` does not fit in 64 bits", kernel_, what);
        }
        if (error.matches(PyExc_TypeError)) {
            fail<pybind11::type_error>("{}: `{}` must be {}, not {}", kernel_, what, expected, Py_TYPE(item)->tp_name);
        }
        throw error;
    }

    std::string_view kernel_;
    PyObject* const* items_;
};

}  // namespace deep_gemm
