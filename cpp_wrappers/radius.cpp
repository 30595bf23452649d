#include "radius.h"

#include <cstring>
#include <limits>

#include "parallel.h"
#include "scan.h"

namespace kpconv {
namespace {

constexpr int64_t kCellsPerBlock = 256;
// Keeps two points exactly one radius apart in adjoining cells, despite rounding.
constexpr double kMargin = 1.0001;
constexpr int kMostToRank = 192;  // Ranking is quadratic; above this a sort is faster.

using Neighbor = std::pair<double, int32_t>;  // squared distance, index

template <class T>
void copy_vector(const T* from, T* to) {
    std::memcpy(to, from, kLanes * sizeof(T));
}

// The supports in the 27 cells around a query cell, gathered once for all of its queries.
class Surroundings {
public:
    explicit Surroundings(const RadiusIndex& supports) : supports_(supports) {}

    // Cells must come in ascending order: each of the three slabs is then a short step away.
    void move_to(const Cell& centre) {
        if (!started_ || centre[0] != column_[0] || centre[1] != column_[1] ||
            centre[2] != column_[2])
            find_columns(centre);
        const Grid& grid = supports_.grid;
        const std::vector<Cell>& cells = supports_.cells;
        count_ = 0;
        for (auto& [first, end] : columns_) {
            while (first < end && cells[first][3] < centre[3] - 1) ++first;
            int64_t last = first;
            for (int step = 0; step < 3; ++step)
                last += (last < end) & (cells[std::min(last, end - 1)][3] <= centre[3] + 1);
            gather(grid.starts[first], grid.starts[last]);
        }
    }

    // Keeps the supports within the radius of `query`, and returns their number.
    int64_t select(const double* query) {
        return select_within({x_.data(), y_.data(), z_.data(), indices_.data(), count_}, query,
                             supports_.radius * supports_.radius, distances_.data(),
                             selected_.data());
    }

    // Writes the nearest `width` of the `kept` selected supports.
    void write_nearest(int64_t kept, int32_t* row, int64_t width, bool ordered) {
        if (kept <= width && !ordered) {
            std::copy_n(selected_.begin(), kept, row);
            return;
        }
        width = std::min(width, kept);
        if (kept <= kMostToRank) {
            sort_by_rank(static_cast<int>(kept));
        } else {
            for (int64_t i = 0; i < kept; ++i) sorted_[i] = {distances_[i], selected_[i]};
            std::partial_sort(sorted_.begin(), sorted_.begin() + width, sorted_.begin() + kept);
        }
        for (int64_t i = 0; i < width; ++i) row[i] = sorted_[i].second;
    }

private:
    // The ranges of cells in the nine columns around a centre's own; empty ones are left out.
    void find_columns(const Cell& centre) {
        const std::vector<Column>& all = supports_.columns;
        columns_.clear();
        for (int slab = 0; slab < 3; ++slab) {
            const auto before = [&](const Column& column, int64_t y) {
                const int64_t x = centre[1] + slab - 1;
                return (column.item < centre[0]) |
                       ((column.item == centre[0]) &
                        ((column.x < x) | ((column.x == x) & (column.y < y))));
            };
            size_t& first = cursors_[slab];
            if (!started_)
                first = std::lower_bound(all.begin(), all.end(), centre[2] - 1, before) - all.begin();
            while (before(all[first], centre[2] - 1)) ++first;
            for (size_t i = first; before(all[i], centre[2] + 2); ++i)
                columns_.emplace_back(all[i].first_cell, all[i + 1].first_cell);
        }
        column_ = centre;
        started_ = true;
    }

    void gather(int32_t begin, int32_t end) {
        const size_t needed = count_ + (end - begin) + kLanes;
        if (needed > x_.size()) {
            for (auto* values : {&x_, &y_, &z_, &distances_}) values->resize(2 * needed);
            for (auto* values : {&indices_, &selected_}) values->resize(2 * needed);
            sorted_.resize(2 * needed);
        }
        // Whole vectors, past the end if need be: most ranges then take exactly one round.
        int64_t from = begin, to = count_;
        do {
            copy_vector(&supports_.x[from], &x_[to]);
            copy_vector(&supports_.y[from], &y_[to]);
            copy_vector(&supports_.z[from], &z_[to]);
            copy_vector(&supports_.indices[from], &indices_[to]);
            to += kLanes;
        } while ((from += kLanes) < end);
        count_ += end - begin;
    }

    void sort_by_rank(int kept) {
        int64_t ranks[kMostToRank];
        uint8_t ties[kMostToRank] = {};
        rank_values(distances_.data(), kept, ranks);
        for (int i = 0; i < kept; ++i) {
            // Equal distances share a rank, and are put in the order of their indices.
            int64_t slot = ranks[i] + ties[ranks[i]]++;
            for (; slot > ranks[i] && sorted_[slot - 1].second > selected_[i]; --slot)
                sorted_[slot].second = sorted_[slot - 1].second;
            sorted_[slot].second = selected_[i];
        }
    }

    const RadiusIndex& supports_;
    std::array<size_t, 3> cursors_{};
    Cell column_{};
    std::vector<std::pair<int64_t, int64_t>> columns_;
    bool started_ = false;
    int64_t count_ = 0;
    std::vector<double> x_, y_, z_, distances_;
    std::vector<int32_t> indices_, selected_;
    std::vector<Neighbor> sorted_;
};

// Calls visit(query index, its surroundings, the number selected) for every query.
template <class Visit>
void for_each_query(const RadiusIndex& queries, const RadiusIndex& supports, int threads,
                    const Visit& visit) {
    const Grid& grid = queries.grid;
    for_each_block(grid.size(), kCellsPerBlock, threads, [&](int64_t begin, int64_t end) {
        Surroundings around(supports);
        for (int64_t cell = begin; cell < end; ++cell) {
            around.move_to(queries.cells[cell]);
            for (int32_t i = grid.starts[cell]; i < grid.starts[cell + 1]; ++i)
                visit(grid.order[i], around, around.select(queries.points.point(grid.order[i])));
        }
    });
}

int64_t fullest_row(const RadiusIndex& queries, const RadiusIndex& supports, int threads) {
    std::vector<int64_t> counts(queries.points.size() + 1);
    for_each_query(queries, supports, threads,
                   [&](int32_t query, Surroundings&, int64_t kept) { counts[query] = kept; });
    return *std::max_element(counts.begin(), counts.end());
}

}  // namespace

RadiusIndex::RadiusIndex(const Stack& points, double radius, int threads)
    : points(points),
      radius(radius),
      grid(points, radius * kMargin, threads),
      cells(locate_cells(grid, points, radius * kMargin)),
      indices(grid.order) {
    indices.resize(points.size() + kLanes);
    for (auto* axis : {&x, &y, &z}) axis->resize(indices.size());
    for (int64_t i = 0; i < points.size(); ++i) {
        const double* point = points.point(indices[i]);
        x[i] = point[0];
        y[i] = point[1];
        z[i] = point[2];
    }
    for (int64_t i = 0; i < grid.size(); ++i) {
        const Cell& cell = cells[i];
        if (i == 0 || columns.back().y != cell[2] || columns.back().x != cell[1] ||
            columns.back().item != cell[0])
            columns.push_back({cell[0], cell[1], cell[2], i});
    }
    columns.push_back({std::numeric_limits<int64_t>::max(), 0, 0, grid.size()});
}

Table radius_neighbors(const RadiusIndex& queries, const RadiusIndex& supports, int64_t limit,
                       int threads, bool ordered) {
    const int64_t width = limit == kNoLimit ? fullest_row(queries, supports, threads) : limit;
    Table table(queries.points.size(), width, supports.points.size());
    for_each_query(queries, supports, threads,
                   [&](int32_t query, Surroundings& around, int64_t kept) {
                       around.write_nearest(kept, table.row(query), width, ordered);
                   });
    return table;
}

}  // namespace kpconv
