// The Python module. kpconv.geometry validates every argument before it gets here.
#include "arrays.h"
#include "farthest.h"
#include "nearest.h"
#include "pyramid.h"
#include "radius.h"
#include "subsample.h"

namespace kpconv {
namespace {

using Lengths = std::vector<int32_t>;
using kpconv::to_array;

py::object to_array(Table&& table) {
    return to_array(std::move(table.indices), {table.rows, table.width});
}

template <class T>
py::list to_arrays(std::vector<T>& levels) {
    py::list arrays;
    for (T& level : levels) arrays.append(to_array(std::move(level)));
    return arrays;
}

py::tuple subsample(const Array<double>& points, const Lengths& lengths, double cell_size,
                    const std::optional<Array<double>>& features,
                    const std::optional<Array<int64_t>>& labels, int threads) {
    const Stack stack(points.data(), lengths);
    const Grid grid = without_gil([&] { return Grid(stack, cell_size, threads); });
    const auto means_of = [&](const Array<double>& values) {
        const double* data = values.data();
        const py::ssize_t columns = values.shape(1);
        return to_array(without_gil([&] { return cell_means(grid, data, columns, threads); }),
                        {grid.size(), columns});
    };
    const auto majorities_of = [&](const int64_t* data) {
        return to_array(without_gil([&] { return cell_majorities(grid, data, threads); }));
    };
    return py::make_tuple(means_of(points), features ? means_of(*features) : py::none(),
                          labels ? majorities_of(labels->data()) : py::none(),
                          to_array(cells_in_each_item(grid, stack)),
                          to_array(without_gil([&] { return cell_of_each_point(grid, threads); })));
}

py::object within_radius(const Array<double>& queries, const Lengths& query_lengths,
                         const Array<double>& supports, const Lengths& support_lengths,
                         double radius, int64_t limit, int threads, bool ordered) {
    const Stack from(queries.data(), query_lengths), to(supports.data(), support_lengths);
    return to_array(without_gil([&] {
        const RadiusIndex index(to, radius, threads);
        if (from.xyz == to.xyz && from.offsets == to.offsets)
            return radius_neighbors(index, index, limit, threads, ordered);
        return radius_neighbors(RadiusIndex(from, radius, threads), index, limit, threads, ordered);
    }));
}

py::object nearest(const Array<double>& queries, const Lengths& query_lengths,
                   const Array<double>& supports, const Lengths& support_lengths, int64_t k,
                   int threads) {
    const Stack from(queries.data(), query_lengths), to(supports.data(), support_lengths);
    return to_array(without_gil([&] { return nearest_neighbors(from, to, k, threads); }));
}

py::object farthest(const Array<double>& points, const Lengths& lengths, const Lengths& counts,
                    int threads) {
    const Stack stack(points.data(), lengths);
    return to_array(without_gil([&] { return farthest_points(stack, counts, threads); }));
}

py::tuple pyramid(const Array<double>& points, const Lengths& lengths,
                  const std::vector<std::tuple<double, double, double, int64_t>>& levels,
                  bool single_precision, int threads) {
    std::vector<LevelPlan> plans;
    for (const auto& [cell_size, radius, pool_radius, limit] : levels)
        plans.push_back({cell_size, radius, pool_radius, limit});
    std::vector<double> first(points.data(), points.data() + points.size());
    Pyramid built = without_gil(
        [&] { return build_pyramid(std::move(first), lengths, plans, single_precision, threads); });

    py::list level_points;
    for (auto& values : built.points) {
        const auto rows = static_cast<py::ssize_t>(values.size() / 3);
        level_points.append(to_array(std::move(values), {rows, 3}));
    }
    return py::make_tuple(level_points, to_arrays(built.lengths), to_arrays(built.neighbors),
                          to_arrays(built.pools), to_arrays(built.upsamples));
}

}  // namespace
}  // namespace kpconv

PYBIND11_MODULE(native, module) {
    module.def("subsample", &kpconv::subsample, "points"_a.noconvert(), "lengths"_a, "cell_size"_a,
               "features"_a.noconvert(), "labels"_a.noconvert(), "threads"_a);
    module.def("within_radius", &kpconv::within_radius, "queries"_a.noconvert(), "query_lengths"_a,
               "supports"_a.noconvert(), "support_lengths"_a, "radius"_a, "limit"_a, "threads"_a,
               "ordered"_a = true);
    module.def("nearest", &kpconv::nearest, "queries"_a.noconvert(), "query_lengths"_a,
               "supports"_a.noconvert(), "support_lengths"_a, "k"_a, "threads"_a);
    module.def("farthest", &kpconv::farthest, "points"_a.noconvert(), "lengths"_a, "counts"_a,
               "threads"_a);
    module.def("pyramid", &kpconv::pyramid, "points"_a.noconvert(), "lengths"_a, "levels"_a,
               "single_precision"_a, "threads"_a);
    kpconv::bind_blocks(module);
    kpconv::bind_layers(module);
}
