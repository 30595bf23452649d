#include "pyramid.h"

#include "radius.h"
#include "subsample.h"

namespace kpconv {
namespace {

// A point lies within one cell diagonal of its cell's mean, so its nearest mean does too.
constexpr double kDiagonal = 1.75;

Table search(const Stack& queries, const Stack& supports, double radius, int64_t limit,
             int threads) {
    return radius_neighbors(RadiusIndex(queries, radius, threads),
                            RadiusIndex(supports, radius, threads), limit, threads);
}

void add_coarser_level(Pyramid& pyramid, const Stack& fine, double cell_size,
                       bool single_precision, int threads) {
    const Grid grid(fine, cell_size, threads);
    std::vector<double> means = cell_means(grid, fine.xyz, 3, threads);
    if (single_precision)
        for (double& value : means) value = static_cast<float>(value);
    pyramid.points.push_back(std::move(means));
    pyramid.lengths.push_back(cells_in_each_item(grid, fine.items()));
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
        pyramid.pools.push_back(
            plan.pool_radius == plan.radius
                ? radius_neighbors(RadiusIndex(coarse, plan.radius, threads), index, plan.limit,
                                   threads)
                : search(coarse, fine, plan.pool_radius, plan.limit, threads));
        pyramid.upsamples.push_back(search(fine, coarse, kDiagonal * coarse_cell, 1, threads));
    }
    return pyramid;
}

}  // namespace kpconv
