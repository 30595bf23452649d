#include "radius.h"

#include "parallel.h"

// One build serves every x86 processor: the loader picks the widest version that can run.
#if defined(__x86_64__) && defined(__GLIBC__) && !defined(__clang__)
#define KPCONV_VECTORISED __attribute__((target_clones("avx512f", "avx2", "default")))
#else
#define KPCONV_VECTORISED
#endif

namespace kpconv {
namespace {

constexpr int64_t kCellsPerBlock = 256;
constexpr int kLanes = 8;
constexpr int kMostToRank = 192;  // Ranking is quadratic; above this a sort is faster.

using Neighbor = std::pair<double, int32_t>;  // squared distance, index

KPCONV_VECTORISED
void squared_distances(const double* query, const double* x, const double* y, const double* z,
                       int64_t count, double* __restrict out) {
    const double qx = query[0], qy = query[1], qz = query[2];
    for (int64_t i = 0; i < count; ++i) {
        const double dx = x[i] - qx, dy = y[i] - qy, dz = z[i] - qz;
        out[i] = dx * dx + dy * dy + dz * dz;
    }
}

// How many values lie below each one. Unlike a sort this has no branch to mispredict.
// Both arrays must be readable up to the next multiple of kLanes.
KPCONV_VECTORISED
void rank_values(const double* values, int count, int64_t* __restrict ranks) {
    for (int first = 0; first < count; first += kLanes) {
        int64_t below[kLanes] = {};
        for (int other = 0; other < count; ++other)
#pragma GCC unroll 1  // Unrolled, the lanes would stay scalar.
            for (int lane = 0; lane < kLanes; ++lane)
                below[lane] += values[other] < values[first + lane];
        std::copy(below, below + kLanes, ranks + first);
    }
}

// The supports in the 27 cells around a query cell, gathered once for all of its queries.
class Surroundings {
public:
    explicit Surroundings(const RadiusIndex& supports) : supports_(supports) {}

    // Cells must come in ascending order: each of the nine columns is then a short step away.
    void move_to(const Cell& centre) {
        const Grid& grid = supports_.grid;
        count_ = 0;
        for (int column = 0; column < 9; ++column) {
            Cell cell{centre[0], centre[1] + column / 3 - 1, centre[2] + column % 3 - 1,
                      centre[3] - 1};
            int64_t& first = cursors_[column];
            if (!started_)
                first = std::lower_bound(grid.cells.begin(), grid.cells.end(), cell) -
                        grid.cells.begin();
            while (first < grid.size() && grid.cells[first] < cell) ++first;
            cell[3] += 3;
            int64_t last = first;
            while (last < grid.size() && grid.cells[last] < cell) ++last;
            gather(grid.starts[first], grid.starts[last]);
        }
        started_ = true;
    }

    // Keeps the supports within the radius of `query`, and returns their number.
    int64_t select(const double* query) {
        squared_distances(query, x_.data(), y_.data(), z_.data(), count_, distances_.data());
        const double limit = supports_.radius * supports_.radius;
        int64_t kept = 0;
        for (int64_t i = 0; i < count_; ++i) {
            const double distance = distances_[i];
            distances_[kept] = distance;
            selected_[kept] = indices_[i];
            kept += distance <= limit;
        }
        return kept;
    }

    // Writes the nearest `width` of the `kept` selected supports.
    void write_nearest(int64_t kept, int32_t* row, int64_t width) {
        width = std::min(width, kept);
        if (width > 1 && kept <= kMostToRank) {
            sort_by_rank(static_cast<int>(kept));
        } else {
            for (int64_t i = 0; i < kept; ++i) sorted_[i] = {distances_[i], selected_[i]};
            std::partial_sort(sorted_.begin(), sorted_.begin() + width, sorted_.begin() + kept);
        }
        for (int64_t i = 0; i < width; ++i) row[i] = sorted_[i].second;
    }

private:
    void gather(int32_t begin, int32_t end) {
        const size_t needed = count_ + (end - begin) + kLanes;
        if (needed > x_.size()) {
            for (auto* values : {&x_, &y_, &z_, &distances_}) values->resize(2 * needed);
            for (auto* values : {&indices_, &selected_}) values->resize(2 * needed);
            sorted_.resize(2 * needed);
        }
        for (int32_t i = begin; i < end; ++i, ++count_) {
            const int32_t index = supports_.grid.order[i];
            const double* point = supports_.points.point(index);
            x_[count_] = point[0];
            y_[count_] = point[1];
            z_[count_] = point[2];
            indices_[count_] = index;
        }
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
    std::array<int64_t, 9> cursors_{};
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
            around.move_to(grid.cells[cell]);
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

Table radius_neighbors(const RadiusIndex& queries, const RadiusIndex& supports, int64_t limit,
                       int threads) {
    const int64_t width = limit == kNoLimit ? fullest_row(queries, supports, threads) : limit;
    Table table(queries.points.size(), width, supports.points.size());
    for_each_query(queries, supports, threads,
                   [&](int32_t query, Surroundings& around, int64_t kept) {
                       around.write_nearest(kept, table.row(query), width);
                   });
    return table;
}

}  // namespace kpconv
