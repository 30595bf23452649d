#include "pyramid.h"

#include <optional>

#include "nearest.h"
#include "radius.h"
#include "subsample.h"

namespace kpconv {
namespace {

// The table's rows that are still empty get their nearest support, however far it is.
void fill_empty_rows(Table& table, const Stack& queries, const Stack& supports, int threads) {
    std::vector<int64_t> rows;
    std::vector<double> xyz;
    std::vector<int32_t> lengths(queries.items());
    for (int64_t item = 0; item < queries.items(); ++item)
        for (int64_t row = queries.offsets[item]; row < queries.offsets[item + 1]; ++row)
            if (*table.row(row) == supports.size()) {
                rows.push_back(row);
                xyz.insert(xyz.end(), queries.point(row), queries.point(row + 1));
                ++lengths[item];
            }
    Table found = nearest_neighbors(Stack(xyz.data(), lengths), supports, 1, threads);
    for (size_t i = 0; i < rows.size(); ++i) *table.row(rows[i]) = *found.row(i);
}

void add_coarser_level(Pyramid& pyramid, const Stack& fine, double cell_size,
                       bool single_precision, int threads) {
    const Grid grid(fine, cell_size, threads);
    std::vector<double> means = cell_means(grid, fine.xyz, 3, threads);
    if (single_precision)
        for (double& value : means) value = static_cast<float>(value);
    pyramid.points.push_back(std::move(means));
    pyramid.lengths.push_back(cells_in_each_item(grid, fine));
}

}  // namespace

Pyramid build_pyramid(std::vector<double> points, std::vector<int32_t> lengths,
                      const std::vector<LevelPlan>& plans, bool single_precision, int threads) {
    Pyramid pyramid;
    pyramid.points.reserve(plans.size());
    pyramid.points.push_back(std::move(points));
    pyramid.lengths.push_back(std::move(lengths));
    for (size_t level = 0; level < plans.size(); ++level) {
        const LevelPlan& plan = plans[level];
        const Stack fine(pyramid.points[level].data(), pyramid.lengths[level]);
        const RadiusIndex index(fine, plan.radius, threads);
        pyramid.neighbors.push_back(radius_neighbors(index, index, plan.limit, threads));
        if (level + 1 == plans.size()) break;

        const double coarse_cell = plans[level + 1].cell_size;
        add_coarser_level(pyramid, fine, coarse_cell, single_precision, threads);
        const Stack coarse(pyramid.points.back().data(), pyramid.lengths.back());
        const RadiusIndex coarse_index(coarse, plan.pool_radius, threads);
        std::optional<RadiusIndex> other_index;
        const RadiusIndex& fine_index = plan.pool_radius == plan.radius
                                            ? index
                                            : other_index.emplace(fine, plan.pool_radius, threads);
        pyramid.pools.push_back(radius_neighbors(coarse_index, fine_index, plan.limit, threads));
        // The nearest coarse point is nearly always within the radius that is already indexed.
        pyramid.upsamples.push_back(radius_neighbors(fine_index, coarse_index, 1, threads));
        fill_empty_rows(pyramid.upsamples.back(), fine, coarse, threads);
    }
    return pyramid;
}

}  // namespace kpconv
