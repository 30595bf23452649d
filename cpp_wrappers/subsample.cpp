#include "subsample.h"

#include "parallel.h"

namespace kpconv {
namespace {

constexpr int64_t kBlock = 1 << 14;

// One loop, not one in each cell: most cells hold a point or two, and each exit would be a surprise.
template <class Visit>
void for_each_member(const Grid& grid, int64_t cell, int64_t end, const Visit& visit) {
    for (int32_t i = grid.starts[cell], last = grid.starts[end]; i < last; ++i) {
        cell += i == grid.starts[cell + 1];
        visit(cell, grid.order[i]);
    }
}

int64_t majority(std::vector<int64_t>& labels) {
    std::sort(labels.begin(), labels.end());
    int64_t best = 0, best_count = 0;
    for (auto run = labels.begin(); run != labels.end();) {
        const auto run_end = std::upper_bound(run, labels.end(), *run);
        if (run_end - run > best_count) {
            best = *run;
            best_count = run_end - run;
        }
        run = run_end;
    }
    return best;
}

}  // namespace

std::vector<double> cell_means(const Grid& grid, const double* values, int64_t columns,
                               int threads) {
    std::vector<double> means(grid.size() * columns);
    for_each_block(grid.size(), kBlock, threads, [&](int64_t begin, int64_t end) {
        for_each_member(grid, begin, end, [&](int64_t cell, int64_t point) {
            for (int64_t c = 0; c < columns; ++c)
                means[cell * columns + c] += values[point * columns + c];
        });
        for (int64_t cell = begin; cell < end; ++cell) {
            const double count = grid.starts[cell + 1] - grid.starts[cell];
            for (int64_t c = 0; c < columns; ++c) means[cell * columns + c] /= count;
        }
    });
    return means;
}

std::vector<int64_t> cell_majorities(const Grid& grid, const int64_t* labels, int threads) {
    std::vector<int64_t> majorities(grid.size());
    for_each_block(grid.size(), kBlock, threads, [&](int64_t begin, int64_t end) {
        std::vector<int64_t> members;
        for (int64_t cell = begin; cell < end; ++cell) {
            members.clear();
            for (int32_t i = grid.starts[cell]; i < grid.starts[cell + 1]; ++i)
                members.push_back(labels[grid.order[i]]);
            majorities[cell] = majority(members);
        }
    });
    return majorities;
}

std::vector<int32_t> cell_of_each_point(const Grid& grid, int threads) {
    std::vector<int32_t> inverse(grid.order.size());
    for_each_block(grid.size(), kBlock, threads, [&](int64_t begin, int64_t end) {
        for_each_member(grid, begin, end, [&](int64_t cell, int64_t point) {
            inverse[point] = static_cast<int32_t>(cell);
        });
    });
    return inverse;
}

std::vector<int32_t> cells_in_each_item(const Grid& grid, const Stack& points) {
    const auto first_cell = [&](int64_t item) {
        return std::lower_bound(grid.starts.begin(), grid.starts.end(), points.offsets[item]);
    };
    std::vector<int32_t> lengths;
    for (int64_t item = 0; item < points.items(); ++item)
        lengths.push_back(static_cast<int32_t>(first_cell(item + 1) - first_cell(item)));
    return lengths;
}

}  // namespace kpconv
