// The two shapes that every routine shares: stacked points in, a table of neighbours out.
#pragma once

#include <stddef.h>

#include <cstdint>
#include <vector>

namespace kpconv {

// A view of several clouds ("items") stored end to end.
struct Stack {
    const double* xyz;             // [size, 3]
    std::vector<int64_t> offsets;  // item i holds the points offsets[i] to offsets[i + 1]

    Stack(const double* xyz, const std::vector<int32_t>& lengths) : xyz(xyz), offsets{0} {
        for (const int32_t length : lengths) offsets.push_back(offsets.back() + length);
    }
    int64_t size() const { return offsets.back(); }
    int64_t items() const { return static_cast<int64_t>(offsets.size()) - 1; }
    const double* point(int64_t index) const { return xyz + 3 * index; }
};

// Nearest first, ties by index, padded with the number of supports.
struct Table {
    std::vector<int32_t> indices;  // [rows, width]
    int64_t rows = 0;
    int64_t width = 0;

    Table(int64_t rows, int64_t width, int64_t supports)
        : indices(rows * width, static_cast<int32_t>(supports)), rows(rows), width(width) {}
    int32_t* row(int64_t index) { return indices.data() + index * width; }
};

}  // namespace kpconv
