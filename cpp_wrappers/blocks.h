// From a file's points to cells in the order of their buckets, with their heights above the
// terrain. kpconv/data/blocks.py says what blocks and buckets are.
#pragma once

#include <cstdint>
#include <cstring>
#include <vector>

namespace kpconv {

// Rows that may be a field of records, and so need be neither adjacent nor aligned.
template <class T>
struct Strided {
    const char* data;
    int64_t stride, width;  // in bytes, and in values

    T operator()(int64_t row, int64_t column = 0) const {
        T value;
        std::memcpy(&value, data + row * stride + column * sizeof(T), sizeof(T));
        return value;
    }
};

struct Lattice {
    double cell_size;
    int64_t side;  // of a square, in cells
};

using Table4 = std::vector<int64_t>;  // [squares, 4]: x, y, first row, last row + 1

// Lays the columns side by side in `out`, with each square's rows together and in their old order.
Table4 rows_by_square(Strided<double> xyz, int64_t size, Lattice lattice,
                      const std::vector<Strided<char>>& columns, char* out);

// The cells are in the order of their squares, and then of their x, y and z.
struct SquaresOfCells {
    std::vector<double> xyz;
    std::vector<float> channels;
    std::vector<int16_t> labels;
    std::vector<int32_t> inverse;  // each point's cell
    Table4 squares;
};

// It keeps a count for each column of cells in the points' box, so the box must be small. Positions
// are summed in whole `steps` to a metre, if there are any: then their order changes no digit. A
// cell takes its commonest label that is not negative, if `labels` has data.
SquaresOfCells cells_by_square(Strided<double> xyz, Strided<float> channels,
                               Strided<int16_t> labels, int64_t size, Lattice lattice,
                               double steps);

constexpr int64_t kPatches = 8;  // along a bucket

struct Buckets {
    const double* xyz;     // of their cells
    const int64_t* table;  // as in Table4, though its rows need not count from zero
    int64_t size;
    double patch_side;
};

// Fills [buckets, 8, 8] with the lowest z of each patch; infinite where it has no cell.
void patch_lows(const Buckets& buckets, float* out);

// [8 X, 8 Y, channels] for the patches of X by Y buckets. Its first channels are surfaces.
struct Raster {
    const float* values;
    int64_t columns, channels, surfaces;
};

// Gives each cell its own channels, and then each raster's: its height above a surface, or the
// value.
void sample_rasters(const Buckets& buckets, Strided<float> channels,
                    const std::vector<Raster>& rasters, const int64_t first_bucket[2], float* out);

}  // namespace kpconv
