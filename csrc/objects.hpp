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

static_assert(sizeof(long) == sizeof(int64_t));  // Python converts to `long` faster than to `long long`.

inline int64_t as_integer(py::handle object) {
    const int64_t result = PyLong_AsLong(object.ptr());
    if (result == -1 && PyErr_Occurred()) {
        throw py::error_already_set();
    }
    return result;
}

inline py::object interned(const std::string& text) { return owned(PyUnicode_InternFromString(text.c_str())); }

// Guards a stretch of code that calls no Python. Where there is a GIL, that already does.
class Mutex {
public:
#ifdef Py_GIL_DISABLED
    void lock() { PyMutex_Lock(&mutex_); }
    void unlock() { PyMutex_Unlock(&mutex_); }

private:
    PyMutex mutex_{};  // A thread that waits for it does not hold up the garbage collector.
#else
    void lock() {}
    void unlock() {}
#endif
};

// A property or method of a class, looked up once for all its instances.
class Member {
public:
    Member(py::handle type, const char* name) : member_(type.attr(name)) {}

    py::object of(py::handle object) const {
        return owned(Py_TYPE(member_.ptr())->tp_descr_get(member_.ptr(), object.ptr(), nullptr));
    }

    py::object call(py::handle object) const {
        PyObject* self = object.ptr();
        return owned(PyObject_Vectorcall(member_.ptr(), &self, 1, nullptr));
    }

private:
    py::object member_;
};

}  // namespace deep_gemm
