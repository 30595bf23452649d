// Points grouped by grid cell. Only occupied cells exist, so empty space costs nothing.
#pragma once

#include <array>

#include "stack.h"

namespace kpconv {

using Cell = std::array<int64_t, 4>;  // item, x, y, z

// The cells are in ascending order.
struct Grid {
    std::vector<int32_t> order;   // point indices, by cell and then by index
    std::vector<int32_t> starts;  // cell c holds order[starts[c]] to order[starts[c + 1]]

    Grid(const Stack& points, double cell_size, int threads);
    int64_t size() const { return static_cast<int64_t>(starts.size()) - 1; }
};

// Where the cells are, which only a search needs to know.
std::vector<Cell> locate_cells(const Grid& grid, const Stack& points, double cell_size);

}  // namespace kpconv
