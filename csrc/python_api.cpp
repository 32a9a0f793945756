// `deep_gemm._C`: launches kernels from addresses and integers. It links neither torch nor CUDA.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "plan.hpp"
#include "reader.hpp"

namespace py = pybind11;

namespace pybind11::detail {

// Reads an `int` as a constant, and an `Arg` as a tuple with an index in place of its name.
template <>
struct type_caster<deep_gemm::Value> {
    PYBIND11_TYPE_CASTER(deep_gemm::Value, const_name("int | Arg"));

    bool load(handle source, bool) {
        if (make_caster<int64_t> constant; constant.load(source, false)) {
            value = {-1, constant, 1, 1};
            return true;
        }
        using Fields = std::tuple<int, int64_t, int64_t, int64_t>;
        make_caster<Fields> fields;
        if (!fields.load(source, false)) {
            return false;
        }
        std::tie(value.index, value.times, value.per, value.multiple_of) = cast_op<Fields>(fields);
        return value.index >= 0 && value.per > 0 && value.multiple_of > 0;
    }
};

template <>
struct type_caster<deep_gemm::Role> {
    PYBIND11_TYPE_CASTER(deep_gemm::Role, const_name("Role"));

    bool load(handle source, bool) {
        using Fields = std::tuple<object, int, bool, int, int, decltype(value.any_strides)>;
        const auto [name, kind, written, may_be, row_axis, any_strides] = source.cast<Fields>();
        value = {name, static_cast<deep_gemm::Role::Kind>(kind), written, may_be, row_axis, any_strides};
        return true;
    }
};

}  // namespace pybind11::detail

namespace deep_gemm {
namespace {

py::handle input_error;  // `deep_gemm.errors.InputError`, held for the life of the process.

// The calls on the warm path skip pybind11's dispatch, which builds a tuple and vectors each time.
using FastFunction = py::object (*)(PyObject* self, PyObject* const* items, PyObject* keywords);

template <FastFunction function, Py_ssize_t kPositional>
PyObject* fast_call(PyObject* self, PyObject* const* items, Py_ssize_t count, PyObject* keywords) try {
    if (count != kPositional) {
        fail<py::type_error>("got {} positional arguments, but takes {}", count, kPositional);
    }
    return function(self, items, keywords).release().ptr();
} catch (const InputError& error) {
    PyErr_SetString(input_error.ptr(), error.what());
    return nullptr;
} catch (const py::builtin_exception& error) {
    error.set_error();
    return nullptr;
} catch (py::error_already_set& error) {
    error.restore();
    return nullptr;
} catch (const std::exception& error) {
    PyErr_SetString(PyExc_RuntimeError, error.what());
    return nullptr;
}

// Makes `function` a method of a class, or a function of a module.
template <FastFunction function, Py_ssize_t kPositional>
void define_fast(py::handle scope, const char* name) {
    const auto erased = reinterpret_cast<void (*)()>(fast_call<function, kPositional>);
    static PyMethodDef method = {name, reinterpret_cast<PyCFunction>(erased), METH_FASTCALL | METH_KEYWORDS, nullptr};
    scope.attr(name) =
        owned(PyType_Check(scope.ptr()) ? PyDescr_NewMethod(reinterpret_cast<PyTypeObject*>(scope.ptr()), &method)
                                        : PyCFunction_New(&method, nullptr));
}

// Python has checked the type of a method's `self`, and a full cast would look the class up again.
template <typename Class>
Class& unwrap(PyObject* self) {
    auto held = reinterpret_cast<py::detail::instance*>(self)->get_value_and_holder();
    if (!held.holder_constructed()) {
        throw py::type_error("the object has not been initialised");
    }
    return *held.value_ptr<Class>();
}

CUstream as_stream(PyObject* handle) { return reinterpret_cast<CUstream>(as_integer(handle)); }

py::object launch(PyObject* self, PyObject* const* items, PyObject* keywords) {
    unwrap<Plan>(self).launch(as_stream(items[0]), [&](PyObject* name) -> PyObject* {
        for (const bool by_text :
             {false, true}) {  // Keywords in source code are interned, so the first pass finds them.
            for (Py_ssize_t i = 0; keywords != nullptr && i < PyTuple_GET_SIZE(keywords); ++i) {
                PyObject* keyword = PyTuple_GET_ITEM(keywords, i);
                if (by_text ? PyUnicode_Compare(keyword, name) == 0 : keyword == name) {
                    return items[1 + i];
                }
            }
        }
        return nullptr;
    });
    return py::none();
}

// The dict must be this call's own, since its values are only borrowed.
py::object launch_with(PyObject* self, PyObject* const* items, PyObject*) {
    unwrap<Plan>(self).launch(as_stream(items[0]), [&](PyObject* name) { return PyDict_GetItem(items[1], name); });
    return py::none();
}

py::object read_arguments(PyObject* self, PyObject* const* items, PyObject*) {
    return unwrap<Reader>(self).read(items[0], items[1] == Py_True);
}

py::object green_sms(PyObject*, PyObject* const* items, PyObject*) {
    return py::int_(green_context_sms(static_cast<int>(as_integer(items[0])), as_stream(items[1])));
}

}  // namespace
}  // namespace deep_gemm

// The classes are local to the module, so that they cannot clash with those of another extension.
// Any threads may share a kernel, a plan or a reader. `Parameters` belong to the one thread that fills them.
PYBIND11_MODULE(_C, module, py::mod_gil_not_used()) {
    using namespace deep_gemm;
    using namespace py::literals;

    module.doc() = "The native launcher. Use it through deep_gemm.runtime.";
    input_error = py::object(py::module_::import("deep_gemm.errors").attr("InputError")).release();
    py::register_local_exception_translator([](std::exception_ptr thrown) {
        try {
            std::rethrow_exception(thrown);
        } catch (const InputError& error) {
            PyErr_SetString(input_error.ptr(), error.what());
        }
    });

    py::class_<Kernel>(module, "Kernel", py::module_local())
        .def(py::init<std::string, std::string>(), "cubin"_a, "name"_a);

    py::class_<Parameters>(module, "Parameters", py::module_local())
        .def(py::init<std::string>())
        .def("add_int32", &Parameters::add_int32)
        .def("add_int64", &Parameters::add_int64)
        .def("add_float32", &Parameters::add_float32)
        .def("add_tensor_map", [](Parameters& parameters, std::string name, size_t offset, const std::string& dtype,
                                  Value address, std::vector<Value> sizes, std::vector<Value> strides,
                                  std::vector<cuuint32_t> box, int swizzle, int l2_promotion) {
            parameters.add_tensor_map(offset, {std::move(name), dtype, address, std::move(sizes), std::move(strides),
                                               std::move(box), swizzle, l2_promotion});
        });

    py::class_<Launch>(module, "Launch", py::module_local())
        .def(py::init<Kernel&, int, Parameters, std::array<Value, 3>, unsigned, int, unsigned, bool>(), "kernel"_a,
             "device"_a, "parameters"_a, "grid"_a, "threads"_a, "shared_bytes"_a, "cluster"_a, "pdl"_a);

    py::class_<Plan> plan(module, "Plan", py::module_local());
    plan.def(py::init<std::vector<Launch>, std::vector<std::string>, std::vector<Value>, py::object>(), "launches"_a,
             "names"_a, "scratch"_a, "allocate"_a);
    define_fast<launch, 1>(plan, "launch");
    define_fast<launch_with, 2>(plan, "launch_with");

    py::class_<Reader> reader(module, "Reader", py::module_local());
    reader.def(py::init<std::vector<Role>>(), "roles"_a).def("overlaps", &Reader::overlaps);
    define_fast<read_arguments, 2>(reader, "read");

    define_fast<green_sms, 2>(module, "green_context_sms");
}
