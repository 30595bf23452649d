#include "blocks.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <map>
#include <numeric>
#include <stdexcept>
#include <utility>

#include "rounding.h"

namespace kpconv {
namespace {

constexpr double kMostCells = 1e15;   // from the origin
constexpr double kMostColumns = 1e9;  // Their numbers have 32 bits.

int64_t cell_along(Strided<double> xyz, int64_t row, int axis, const Lattice& lattice) {
    return floor_to_int(xyz(row, axis) / lattice.cell_size);
}

// The points by column of cells, with each square's columns together.
struct Columns {
    std::array<int64_t, 2> low, squares;  // the first square, and their number, along x and y
    std::vector<int32_t> starts, order;

    Columns(Strided<double> xyz, int64_t size, const Lattice& lattice) : order(size) {
        const int64_t side = lattice.side;
        std::vector<int32_t>
            numbers[2];  // along each axis, what a cell adds to its column's number
        for (int axis = 0; axis < 2; ++axis) {
            double least = xyz(0, axis), most = least;
            for (int64_t i = 0; i < size; ++i)
                least = std::min(least, xyz(i, axis)), most = std::max(most, xyz(i, axis));
            low[axis] = floor_divide(floor_to_int(least / lattice.cell_size), side);
            squares[axis] =
                floor_divide(floor_to_int(most / lattice.cell_size), side) + 1 - low[axis];
        }
        if (1.0 * squares[0] * squares[1] * side * side > kMostColumns)
            throw std::invalid_argument("the points lie too far apart to be pooled at once");
        for (int64_t x = 0; x < squares[0] * side; ++x)
            numbers[0].push_back(
                static_cast<int32_t>((x / side * squares[1] * side + x % side) * side));
        for (int64_t y = 0; y < squares[1] * side; ++y)
            numbers[1].push_back(static_cast<int32_t>(y / side * side * side + y % side));

        std::vector<int32_t> column_of(size);
        starts.resize(squares[0] * squares[1] * side * side + 2);
        for (int64_t i = 0; i < size; ++i) {
            column_of[i] = numbers[0][cell_along(xyz, i, 0, lattice) - low[0] * side] +
                           numbers[1][cell_along(xyz, i, 1, lattice) - low[1] * side];
            ++starts[column_of[i] + 2];
        }
        std::partial_sum(starts.begin(), starts.end(), starts.begin());
        for (int32_t i = 0; i < size; ++i) order[starts[column_of[i] + 1]++] = i;
    }
};

// The smallest, if several are as common.
int16_t commonest(std::vector<int16_t>& labels) {
    std::sort(labels.begin(), labels.end());
    int16_t best = -1;
    std::ptrdiff_t best_count = 0;
    for (auto run = labels.begin(); run != labels.end();) {
        const auto end = std::upper_bound(run, labels.end(), *run);
        if (*run >= 0 && end - run > best_count) best = *run, best_count = end - run;
        run = end;
    }
    return best;
}

// Calls visit(bucket, cell, the x and y of its patch within the bucket) for each cell.
template <class Visit>
void for_each_patch(const Buckets& buckets, const Visit& visit) {
    for (int64_t bucket = 0, cell = 0; bucket < buckets.size; ++bucket) {
        const int64_t* row = buckets.table + 4 * bucket;
        const auto within = [&](int axis) {
            const double place =
                buckets.xyz[3 * cell + axis] / buckets.patch_side - row[axis] * kPatches;
            // Rounding must not move a cell's mean out of its bucket.
            return std::clamp<int64_t>(static_cast<int64_t>(place), 0, kPatches - 1);
        };
        for (const int64_t end = cell + row[3] - row[2]; cell < end; ++cell)
            visit(bucket, cell, within(0), within(1));
    }
}

}  // namespace

Table4 rows_by_square(Strided<double> xyz, int64_t size, Lattice lattice,
                      const std::vector<Strided<char>>& columns, char* out) {
    std::map<std::array<int64_t, 2>, int64_t> counts;
    std::vector<int64_t*> count_of(size);
    std::array<int64_t, 2>
        first{};  // the first cell of the last point's square, which the next likely shares
    for (int64_t i = 0; i < size; ++i) {
        const int64_t x = cell_along(xyz, i, 0, lattice), y = cell_along(xyz, i, 1, lattice);
        const uint64_t beyond = std::max<uint64_t>(x - first[0], y - first[1]);
        if (i > 0 && beyond < static_cast<uint64_t>(lattice.side)) {
            count_of[i] = count_of[i - 1];
        } else {
            if (!(std::max(std::abs(xyz(i, 0)), std::abs(xyz(i, 1))) <
                  kMostCells * lattice.cell_size))
                throw std::invalid_argument("a coordinate is too large for so small a cell");
            const std::array square{floor_divide(x, lattice.side), floor_divide(y, lattice.side)};
            count_of[i] = &counts[square];
            first = {square[0] * lattice.side, square[1] * lattice.side};
        }
        ++*count_of[i];
    }
    Table4 table;
    int64_t rows = 0, row_size = 0;
    for (auto& [square, count] : counts) {
        table.insert(table.end(), {square[0], square[1], rows, rows + count});
        rows += std::exchange(count, rows);  // It now holds the square's next free row.
    }
    for (const auto& column : columns) row_size += column.width;
    for (int64_t i = 0; i < size; ++i) {
        char* to = out + (*count_of[i])++ * row_size;
        for (const auto& column : columns) {
            const char* from = column.data + i * column.stride;
            int64_t byte = 0;
            for (; byte + 4 <= column.width; byte += 4) std::memcpy(to + byte, from + byte, 4);
            for (; byte < column.width; ++byte) to[byte] = from[byte];
            to += column.width;
        }
    }
    return table;
}

SquaresOfCells cells_by_square(Strided<double> xyz, Strided<float> channels,
                               Strided<int16_t> labels, int64_t size, Lattice lattice,
                               double steps) {
    SquaresOfCells cells;
    if (size == 0) return cells;
    Columns columns(xyz, size, lattice);
    std::vector<int64_t> heights(size);
    for (int64_t i = 0; i < size; ++i) heights[i] = cell_along(xyz, i, 2, lattice);

    // Number the cells. Most columns hold a point or none.
    std::vector<int32_t>& order = columns.order;
    std::vector<int32_t> starts;  // of each cell, in `order`
    starts.reserve(size + 1);
    const int64_t area = lattice.side * lattice.side;
    for (int64_t square = 0; square < columns.squares[0] * columns.squares[1]; ++square) {
        const int32_t* bounds = &columns.starts[square * area];
        if (bounds[0] == bounds[area]) continue;
        const auto first = static_cast<int64_t>(starts.size());
        for (const int32_t* column = bounds; column < bounds + area; ++column) {
            if (column[1] - column[0] > 1)
                std::sort(order.begin() + column[0], order.begin() + column[1],
                          [&](int32_t a, int32_t b) {
                              return std::pair(heights[a], a) < std::pair(heights[b], b);
                          });
            for (int32_t i = column[0]; i < column[1]; ++i)
                if (i == column[0] || heights[order[i]] != heights[order[i - 1]])
                    starts.push_back(i);
        }
        cells.squares.insert(cells.squares.end(), {columns.low[0] + square / columns.squares[1],
                                                   columns.low[1] + square % columns.squares[1],
                                                   first, static_cast<int64_t>(starts.size())});
    }
    const size_t count = starts.size();
    starts.push_back(static_cast<int32_t>(size));

    cells.xyz.resize(3 * count), cells.channels.resize(channels.width * count);
    cells.labels.assign(count, -1), cells.inverse.resize(size);
    std::vector<double> sums(channels.width);
    std::vector<int16_t> votes;
    for (size_t cell = 0; cell < count; ++cell) {
        double position[3] = {};
        for (int32_t i = starts[cell]; i < starts[cell + 1]; ++i) {
            const int32_t point = order[i];
            cells.inverse[point] = static_cast<int32_t>(cell);
            for (int axis = 0; axis < 3; ++axis)
                position[axis] +=
                    steps ? floor_to_int(xyz(point, axis) * steps + 0.5) : xyz(point, axis);
            for (int64_t c = 0; c < channels.width; ++c) sums[c] += channels(point, c);
            if (labels.data) votes.push_back(labels(point));
        }
        const double members = starts[cell + 1] - starts[cell];
        for (int axis = 0; axis < 3; ++axis)
            cells.xyz[3 * cell + axis] = position[axis] / (members * (steps ? steps : 1));
        for (int64_t c = 0; c < channels.width; ++c)
            cells.channels[cell * channels.width + c] =
                static_cast<float>(std::exchange(sums[c], 0) / members);
        if (labels.data) cells.labels[cell] = commonest(votes);
        votes.clear();
    }
    return cells;
}

void patch_lows(const Buckets& buckets, float* out) {
    std::fill_n(out, buckets.size * kPatches * kPatches, std::numeric_limits<float>::infinity());
    for_each_patch(buckets, [&](int64_t bucket, int64_t cell, int64_t x, int64_t y) {
        float& low = out[(bucket * kPatches + x) * kPatches + y];
        low = std::min(low, static_cast<float>(buckets.xyz[3 * cell + 2]));
    });
}

void sample_rasters(const Buckets& buckets, Strided<float> channels,
                    const std::vector<Raster>& rasters, const int64_t first_bucket[2], float* out) {
    for_each_patch(buckets, [&](int64_t bucket, int64_t cell, int64_t x, int64_t y) {
        x += (buckets.table[4 * bucket] - first_bucket[0]) * kPatches;
        y += (buckets.table[4 * bucket + 1] - first_bucket[1]) * kPatches;
        const auto z = static_cast<float>(buckets.xyz[3 * cell + 2]);
        for (int64_t c = 0; c < channels.width; ++c) *out++ = channels(cell, c);
        for (const Raster& raster : rasters) {
            const float* values = raster.values + (x * raster.columns + y) * raster.channels;
            for (int64_t c = 0; c < raster.channels; ++c)
                *out++ = c < raster.surfaces ? z - values[c] : values[c];
        }
    });
}

}  // namespace kpconv
