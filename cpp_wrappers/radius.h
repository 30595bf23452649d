// Neighbours within a radius, found on a grid whose cells are one radius wide.
#pragma once

#include "grid.h"

namespace kpconv {

constexpr int64_t kNoLimit = 0;

// Points sorted for searches of one radius, as queries or as supports.
struct RadiusIndex {
    const Stack& points;
    double radius;
    Grid grid;

    // The margin keeps two points exactly one radius apart in adjoining cells despite rounding.
    RadiusIndex(const Stack& points, double radius, int threads)
        : points(points), radius(radius), grid(points, radius * 1.0001, threads) {}
};

// Both indices must have the same radius. With kNoLimit the table is as wide as its fullest row.
Table radius_neighbors(const RadiusIndex& queries, const RadiusIndex& supports, int64_t limit,
                       int threads);

}  // namespace kpconv
