// Between NumPy's arrays and C++.
#pragma once

#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <memory>
#include <optional>

namespace py = pybind11;
using namespace pybind11::literals;

namespace kpconv {

template <class T>
using Array = py::array_t<T, py::array::c_style>;

template <class Work>
auto without_gil(const Work& work) {
    const py::gil_scoped_release released;
    return work();
}

// Hands a vector to NumPy without a copy.
template <class T>
py::object to_array(std::vector<T>&& values, std::vector<py::ssize_t> shape) {
    auto owned = std::make_unique<std::vector<T>>(std::move(values));
    const py::capsule owner(owned.get(), [](void* p) { delete static_cast<std::vector<T>*>(p); });
    return Array<T>(shape, owned.release()->data(), owner);
}

template <class T>
py::object to_array(std::vector<T>&& values) {
    const auto size = static_cast<py::ssize_t>(values.size());
    return to_array(std::move(values), {size});
}

void bind_blocks(py::module_ module);
void bind_layers(py::module_ module);

}  // namespace kpconv
