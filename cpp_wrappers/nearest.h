// The k nearest supports, however far away they are.
#pragma once

#include "stack.h"

namespace kpconv {

Table nearest_neighbors(const Stack& queries, const Stack& supports, int64_t k, int threads);

}  // namespace kpconv
