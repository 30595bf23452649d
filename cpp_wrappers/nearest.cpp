#include "nearest.h"

#include <array>

#include "parallel.h"

namespace kpconv {
namespace {

constexpr int64_t kLeafSize = 16;
constexpr int64_t kQueriesPerBlock = 2048;

using Neighbor = std::pair<double, int32_t>;  // squared distance, index
using Vector = std::array<double, 3>;

double squared_norm(const Vector& v) { return v[0] * v[0] + v[1] * v[1] + v[2] * v[2]; }

// A k-d tree of one item. Node n splits its range at the middle; its children are 2n+1 and 2n+2.
class Tree {
public:
    Tree(const Stack& points, int64_t item) {
        for (int64_t i = points.offsets[item]; i < points.offsets[item + 1]; ++i) {
            const double* p = points.point(i);
            entries_.push_back({{p[0], p[1], p[2]}, static_cast<int32_t>(i)});
        }
        if (!entries_.empty()) build(0, 0, entries_.size());
    }

    // Leaves up to k neighbours in `found`, nearest first.
    void search(const double* query, size_t k, std::vector<Neighbor>& found) const {
        found.clear();
        if (!entries_.empty()) descend(0, 0, entries_.size(), query, k, found);
        std::sort_heap(found.begin(), found.end());
    }

private:
    struct Entry {
        Vector point;
        int32_t index;
    };
    struct Box {
        Vector low, high;
    };

    void build(size_t node, int64_t begin, int64_t end) {
        Box box{entries_[begin].point, entries_[begin].point};
        for (int64_t i = begin; i < end; ++i)
            for (int axis = 0; axis < 3; ++axis) {
                box.low[axis] = std::min(box.low[axis], entries_[i].point[axis]);
                box.high[axis] = std::max(box.high[axis], entries_[i].point[axis]);
            }
        boxes_.resize(std::max(boxes_.size(), node + 1));
        boxes_[node] = box;
        if (end - begin <= kLeafSize) return;

        int widest = 0;
        for (int axis = 1; axis < 3; ++axis)
            if (box.high[axis] - box.low[axis] > box.high[widest] - box.low[widest]) widest = axis;
        const int64_t middle = (begin + end) / 2;
        std::nth_element(
            entries_.begin() + begin, entries_.begin() + middle, entries_.begin() + end,
            [widest](const Entry& a, const Entry& b) { return a.point[widest] < b.point[widest]; });
        build(2 * node + 1, begin, middle);
        build(2 * node + 2, middle, end);
    }

    double distance_to_box(size_t node, const double* query) const {
        Vector gap;
        for (int axis = 0; axis < 3; ++axis)
            gap[axis] = std::max({boxes_[node].low[axis] - query[axis], 0.0,
                                  query[axis] - boxes_[node].high[axis]});
        return squared_norm(gap);
    }

    void descend(size_t node, int64_t begin, int64_t end, const double* query, size_t k,
                 std::vector<Neighbor>& heap) const {
        if (end - begin <= kLeafSize) {
            for (int64_t i = begin; i < end; ++i) offer(entries_[i], query, k, heap);
            return;
        }
        const int64_t edges[] = {begin, (begin + end) / 2, end};
        const double gaps[] = {distance_to_box(2 * node + 1, query),
                               distance_to_box(2 * node + 2, query)};
        const int nearer = gaps[1] < gaps[0];
        for (const int side : {nearer, 1 - nearer})
            if (heap.size() < k || gaps[side] <= heap.front().first)
                descend(2 * node + 1 + side, edges[side], edges[side + 1], query, k, heap);
    }

    static void offer(const Entry& entry, const double* query, size_t k,
                      std::vector<Neighbor>& heap) {
        const Vector& p = entry.point;
        const Neighbor candidate{squared_norm({p[0] - query[0], p[1] - query[1], p[2] - query[2]}),
                                 entry.index};
        if (heap.size() == k) {
            if (!(candidate < heap.front())) return;
            std::pop_heap(heap.begin(), heap.end());
            heap.pop_back();
        }
        heap.push_back(candidate);
        std::push_heap(heap.begin(), heap.end());
    }

    std::vector<Entry> entries_;
    std::vector<Box> boxes_;
};

}  // namespace

Table nearest_neighbors(const Stack& queries, const Stack& supports, int64_t k, int threads) {
    Table table(queries.size(), k, supports.size());
    for (int64_t item = 0; item < queries.items(); ++item) {
        const int64_t first = queries.offsets[item], count = queries.offsets[item + 1] - first;
        if (count == 0) continue;
        const Tree tree(supports, item);
        for_each_block(count, kQueriesPerBlock, threads, [&](int64_t begin, int64_t end) {
            std::vector<Neighbor> found;
            for (int64_t query = first + begin; query < first + end; ++query) {
                tree.search(queries.point(query), k, found);
                for (size_t i = 0; i < found.size(); ++i) table.row(query)[i] = found[i].second;
            }
        });
    }
    return table;
}

}  // namespace kpconv
