// `deep_gemm._C`: launches kernels from addresses and integers. It links neither torch nor CUDA.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "plan.hpp"

namespace py = pybind11;

namespace pybind11::detail {

// Reads an `int` as a constant, and an `Arg` as the tuple that it is.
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

}  // namespace pybind11::detail

namespace deep_gemm {
namespace {

py::handle input_error;  // `deep_gemm.errors.InputError`, held for the life of the process.

// `Plan.launch(stream, *arguments)` is the one hot call, so it skips pybind11's dispatch, which builds a tuple and
// vectors each time.
PyObject* launch(PyObject* self, PyObject* const* items, Py_ssize_t count) try {
    if (count == 0) {
        throw py::type_error("launch() needs a stream");
    }
    void* stream = PyLong_AsVoidPtr(items[0]);
    if (stream == nullptr && PyErr_Occurred()) {
        return nullptr;
    }
    Plan& plan = py::handle(self).cast<Plan&>();
    plan.launch(static_cast<CUstream>(stream), Arguments(plan.name(), items + 1, count - 1));
    Py_RETURN_NONE;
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

PyMethodDef launch_method = {"launch", reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(launch)),
                             METH_FASTCALL, "launch($self, stream, /, *arguments)\n--\n\nQueues the kernel."};

}  // namespace
}  // namespace deep_gemm

// The classes are local to the module, so that they cannot clash with those of another extension.
PYBIND11_MODULE(_C, module) {
    using namespace deep_gemm;
    using namespace py::literals;

    module.doc() = "The native launcher. Use it through deep_gemm.runtime.";
    input_error = py::object(py::module_::import("deep_gemm.errors").attr("InputError")).release();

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

    py::class_<Plan> plan(module, "Plan", py::module_local());
    plan.def(py::init<Kernel&, int, Parameters, std::array<Value, 3>, unsigned, int, unsigned, bool>(), "kernel"_a,
             "device"_a, "parameters"_a, "grid"_a, "threads"_a, "shared_bytes"_a, "cluster"_a, "pdl"_a)
        .def_property_readonly("name", &Plan::name);
    plan.attr("launch") = py::reinterpret_steal<py::object>(
        PyDescr_NewMethod(reinterpret_cast<PyTypeObject*>(plan.ptr()), &launch_method));

    module.def("set_compile_only", [](bool flag) { Plan::compile_only = flag; });
    module.def("get_compile_only", [] { return Plan::compile_only; });
}
