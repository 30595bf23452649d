#include "farthest.h"

#include <algorithm>
#include <limits>

#include "parallel.h"

namespace kpconv {
namespace {

constexpr int64_t kRunLength = 64;
constexpr double kTaken = -1;

// Consecutive points and their box. A new sample that is farther from the box than the run's
// farthest point is from the old ones changes nothing, so ordered clouds skip most runs.
struct Run {
    int64_t begin, end;
    double low[3], high[3];
    int64_t farthest;
};

double squared(double x, double y, double z) { return x * x + y * y + z * z; }

std::vector<Run> make_runs(const double* xyz, int64_t size) {
    std::vector<Run> runs;
    for (int64_t begin = 0; begin < size; begin += kRunLength) {
        Run run{begin, std::min(size, begin + kRunLength), {}, {}, begin};
        for (int axis = 0; axis < 3; ++axis) {
            run.low[axis] = run.high[axis] = xyz[3 * begin + axis];
            for (int64_t i = begin; i < run.end; ++i) {
                run.low[axis] = std::min(run.low[axis], xyz[3 * i + axis]);
                run.high[axis] = std::max(run.high[axis], xyz[3 * i + axis]);
            }
        }
        runs.push_back(run);
    }
    return runs;
}

double squared_gap(const Run& run, const double* p) {
    const auto gap = [&](int a) { return std::max({run.low[a] - p[a], p[a] - run.high[a], 0.0}); };
    return squared(gap(0), gap(1), gap(2));
}

void sample_item(const double* xyz, int64_t size, int64_t first, int32_t count, int32_t* out) {
    std::vector<double> distances(size, std::numeric_limits<double>::infinity());
    std::vector<Run> runs = make_runs(xyz, size);
    int64_t chosen = 0;
    for (int32_t taken = 0; taken < count; ++taken) {
        out[taken] = static_cast<int32_t>(first + chosen);
        distances[chosen] = kTaken;
        const double* p = xyz + 3 * chosen;
        chosen = 0;
        for (Run& run : runs) {
            const double before = distances[run.farthest];
            if (before == kTaken || squared_gap(run, p) < before) {
                double most = kTaken;
                for (int64_t i = run.begin; i < run.end; ++i) {
                    const double* q = xyz + 3 * i;
                    const double to_new = squared(q[0] - p[0], q[1] - p[1], q[2] - p[2]);
                    distances[i] = std::min(distances[i], to_new);
                    if (distances[i] > most) most = distances[run.farthest = i];
                }
            }
            if (distances[run.farthest] > distances[chosen]) chosen = run.farthest;
        }
    }
}

}  // namespace

std::vector<int32_t> farthest_points(const Stack& stack, const std::vector<int32_t>& counts,
                                     int threads) {
    const Stack samples(nullptr, counts);
    std::vector<int32_t> indices(samples.size());
    for_each_block(stack.items(), 1, threads, [&](int64_t item, int64_t) {
        const int64_t first = stack.offsets[item];
        sample_item(stack.point(first), stack.offsets[item + 1] - first, first, counts[item],
                    indices.data() + samples.offsets[item]);
    });
    return indices;
}

}  // namespace kpconv
