// Every level of a stacked batch, with the tables that link them.
#pragma once

#include "stack.h"

namespace kpconv {

struct LevelPlan {
    double cell_size;
    double radius;       // of this level's own neighbours
    double pool_radius;  // around the points of the next level
    int64_t limit;
};

struct Pyramid {
    std::vector<std::vector<double>> points;
    std::vector<std::vector<int32_t>> lengths;
    std::vector<Table> neighbors;
    std::vector<Table> pools;      // one fewer than the levels
    std::vector<Table> upsamples;  // one fewer than the levels
};

// With `single_precision` each level is rounded to float before it is searched, so that the
// tables describe the points that the caller will hold.
Pyramid build_pyramid(std::vector<double> points, std::vector<int32_t> lengths,
                      const std::vector<LevelPlan>& plans, bool single_precision, int threads);

}  // namespace kpconv
