// What each occupied cell of a grid becomes: a mean, a majority label, a place in the stack.
#pragma once

#include "grid.h"

namespace kpconv {

// values: [points, columns]. Returns [cells, columns].
std::vector<double> cell_means(const Grid& grid, const double* values, int64_t columns, int threads);

// The most frequent label of each cell; of equally frequent ones, the smallest.
std::vector<int64_t> cell_majorities(const Grid& grid, const int64_t* labels, int threads);

std::vector<int32_t> cell_of_each_point(const Grid& grid, int threads);

std::vector<int32_t> cells_in_each_item(const Grid& grid, const Stack& points);

}  // namespace kpconv
