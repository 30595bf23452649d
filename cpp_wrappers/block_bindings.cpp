// Blocks as Python sees them. kpconv/data/blocks.py sees to it that shapes and indices fit.
#include "arrays.h"
#include "blocks.h"

namespace kpconv {
namespace {

// The values within a row must be adjacent.
template <class T>
Strided<T> strided(const py::array& array) {
    const py::ssize_t values = array.ndim() > 1 ? array.shape(1) : 1;
    if (values > 1 && array.size() && array.strides(1) != array.itemsize())
        throw std::invalid_argument("the values of a row are not adjacent");
    const auto width = values * array.itemsize() / static_cast<py::ssize_t>(sizeof(T));
    return {static_cast<const char*>(array.data()), array.strides(0), width};
}

py::object to_table(Table4&& table) {
    const auto rows = static_cast<py::ssize_t>(table.size() / 4);
    return to_array(std::move(table), {rows, 4});
}

Buckets as_buckets(const Array<double>& xyz, const Array<int64_t>& table, double patch_side) {
    return {xyz.data(), table.data(), table.shape(0), patch_side};
}

py::tuple rows(const py::array_t<double>& xyz, const std::vector<py::array>& columns,
               double cell_size, int64_t side) {
    std::vector<Strided<char>> parts;
    py::ssize_t row_size = 0;
    for (const py::array& column : columns)
        row_size += parts.emplace_back(strided<char>(column)).width;
    const py::ssize_t size = xyz.shape(0);
    Array<uint8_t> records({size, row_size});
    char* out = reinterpret_cast<char*>(records.mutable_data());
    const auto points = strided<double>(xyz);
    Table4 table =
        without_gil([&] { return rows_by_square(points, size, {cell_size, side}, parts, out); });
    return py::make_tuple(records, to_table(std::move(table)));
}

py::tuple cells(const py::array_t<double>& xyz, const py::array_t<float>& channels,
                const std::optional<py::array_t<int16_t>>& labels, double cell_size, int64_t side,
                double steps) {
    const auto points = strided<double>(xyz);
    const auto values = strided<float>(channels);
    const auto votes = labels ? strided<int16_t>(*labels) : Strided<int16_t>{};
    const py::ssize_t size = xyz.shape(0);
    SquaresOfCells found = without_gil(
        [&] { return cells_by_square(points, values, votes, size, {cell_size, side}, steps); });
    const auto count = static_cast<py::ssize_t>(found.labels.size());
    return py::make_tuple(to_array(std::move(found.xyz), {count, 3}),
                          to_array(std::move(found.channels), {count, channels.shape(1)}),
                          to_array(std::move(found.labels)), to_array(std::move(found.inverse)),
                          to_table(std::move(found.squares)));
}

Array<float> lows(const Array<double>& xyz, const Array<int64_t>& table, double patch_side) {
    const Buckets buckets = as_buckets(xyz, table, patch_side);
    Array<float> result(std::vector<py::ssize_t>{table.shape(0), kPatches, kPatches});
    float* out = result.mutable_data();
    without_gil([&] { patch_lows(buckets, out); });
    return result;
}

Array<float> sample(const Array<double>& xyz, const Array<int64_t>& table, double patch_side,
                    const py::array_t<float>& channels,
                    const std::vector<std::tuple<Array<float>, int64_t>>& layers,
                    const std::array<int64_t, 2>& first_bucket) {
    const Buckets buckets = as_buckets(xyz, table, patch_side);
    const auto own = strided<float>(channels);
    std::vector<Raster> rasters;
    py::ssize_t width = channels.shape(1);
    for (const auto& [values, surfaces] : layers) {
        rasters.push_back({values.data(), values.shape(1), values.shape(2), surfaces});
        width += values.shape(2);
    }
    Array<float> result({xyz.shape(0), width});
    float* out = result.mutable_data();
    without_gil([&] { sample_rasters(buckets, own, rasters, first_bucket.data(), out); });
    return result;
}

}  // namespace

void bind_blocks(py::module_ module) {
    module.def("rows_by_square", &rows, "xyz"_a, "columns"_a, "cell_size"_a, "side"_a);
    module.def("cells_by_square", &cells, "xyz"_a, "channels"_a, "labels"_a, "cell_size"_a,
               "side"_a, "steps"_a);
    module.def("patch_lows", &lows, "xyz"_a, "buckets"_a, "patch_side"_a);
    module.def("sample_rasters", &sample, "xyz"_a, "buckets"_a, "patch_side"_a, "channels"_a,
               "rasters"_a, "first_bucket"_a);
}

}  // namespace kpconv
