// Farthest-point sampling.
#pragma once

#include "stack.h"

namespace kpconv {

// counts[i] indices into the stack for item i, which must hold at least that many points. Each
// item starts at its first point; ties go to the lowest index, and no point is taken twice.
std::vector<int32_t> farthest_points(const Stack& stack, const std::vector<int32_t>& counts,
                                     int threads);

}  // namespace kpconv
