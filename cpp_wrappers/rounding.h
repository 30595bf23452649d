#pragma once

#include <cstdint>

namespace kpconv {

// std::floor is a library call unless the build targets SSE4.1.
inline int64_t floor_to_int(double value) {
    const auto truncated = static_cast<int64_t>(value);
    return truncated - (value < static_cast<double>(truncated));
}

// Rounds down, where the operator rounds towards zero.
inline int64_t floor_divide(int64_t value, int64_t divisor) {
    return value / divisor - (value % divisor < 0);
}

}  // namespace kpconv
