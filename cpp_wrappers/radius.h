// Neighbours within a radius, found on a grid whose cells are one radius wide.
#pragma once

#include "grid.h"

namespace kpconv {

constexpr int64_t kNoLimit = 0;

// The cells above one another.
struct Column {
    int64_t item, x, y, first_cell;
};

// Points sorted for searches of one radius, as queries or as supports.
struct RadiusIndex {
    const Stack& points;
    double radius;
    Grid grid;
    std::vector<Cell> cells;
    std::vector<Column> columns;  // ascending, and then one that lies beyond them all
    std::vector<int32_t> indices;  // with x, y and z: in the grid's order, padded by one vector
    std::vector<double> x, y, z;

    RadiusIndex(const Stack& points, double radius, int threads);
};

// Both indices must have the same radius. With kNoLimit the table is as wide as its fullest row.
// A row holds the nearest either way, but only if `ordered` do they come nearest first.
Table radius_neighbors(const RadiusIndex& queries, const RadiusIndex& supports, int64_t limit,
                       int threads, bool ordered = true);

}  // namespace kpconv
