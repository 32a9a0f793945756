// Python's C API, with its errors turned into exceptions.
#pragma once

#include <pybind11/pybind11.h>

#include <cstdint>
#include <string>

namespace deep_gemm {

namespace py = pybind11;

inline py::object owned(PyObject* result) {
    if (result == nullptr) {
        throw py::error_already_set();
    }
    return py::reinterpret_steal<py::object>(result);
}

inline int64_t as_integer(py::handle object) {
    const int64_t result = PyLong_AsLongLong(object.ptr());
    if (result == -1 && PyErr_Occurred()) {
        throw py::error_already_set();
    }
    return result;
}

inline py::object interned(const std::string& text) { return owned(PyUnicode_InternFromString(text.c_str())); }

// The name of an attribute. It is never freed, so a static one is safe when the interpreter exits.
class Attribute {
public:
    explicit Attribute(const char* name) : name_(interned(name).release()) {}

    py::object of(py::handle object) const { return owned(PyObject_GetAttr(object.ptr(), name_.ptr())); }
    py::object call(py::handle object) const { return owned(PyObject_CallMethodNoArgs(object.ptr(), name_.ptr())); }

private:
    py::handle name_;
};

}  // namespace deep_gemm
