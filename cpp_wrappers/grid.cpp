#include "grid.h"

#include <numeric>

#include "parallel.h"
#include "rounding.h"

namespace kpconv {
namespace {

constexpr int64_t kBlock = 1 << 15;

int bits_to_hold(uint64_t value) {
    int bits = 0;
    for (; value != 0; value >>= 1) ++bits;
    return bits;
}

Cell cell_at(int64_t item, const double* p, double cell_size) {
    return {item, floor_to_int(p[0] / cell_size), floor_to_int(p[1] / cell_size),
            floor_to_int(p[2] / cell_size)};
}

struct Locator {
    const Stack& points;
    double cell_size;
    std::vector<int32_t> item_of;  // empty for a single item

    Locator(const Stack& points, double cell_size) : points(points), cell_size(cell_size) {
        for (int32_t item = 0; points.items() > 1 && item < points.items(); ++item)
            item_of.resize(points.offsets[item + 1], item);
    }
    Cell operator()(int64_t index) const {
        return cell_at(item_of.empty() ? 0 : item_of[index], points.point(index), cell_size);
    }

    std::pair<Cell, Cell> bounds() const {
        std::array<double, 3> low{points.xyz[0], points.xyz[1], points.xyz[2]}, high = low;
        for (int64_t i = 1; i < points.size(); ++i)
            for (int axis = 0; axis < 3; ++axis) {
                low[axis] = std::min(low[axis], points.point(i)[axis]);
                high[axis] = std::max(high[axis], points.point(i)[axis]);
            }
        return {cell_at(0, low.data(), cell_size),
                cell_at(points.items() - 1, high.data(), cell_size)};
    }
};

// A stable radix sort of `order` by the low `bits` of `keys`.
void sort_by_keys(std::vector<int32_t>& order, std::vector<uint64_t>& keys, int bits, int threads) {
    const auto size = static_cast<int64_t>(order.size());
    const int64_t part_size = std::max(kBlock, count_blocks(size, threads));
    std::vector<int32_t> next_order(size);
    std::vector<uint64_t> next_keys(size);
    // Wider digits save a pass, but their table of counts must be small beside the points.
    const int64_t passes = std::max<int64_t>(count_blocks(bits, size > kBlock ? 13 : 10), 1);
    const int64_t digit_bits = count_blocks(bits, passes);
    const uint64_t mask = (uint64_t{1} << digit_bits) - 1;
    for (int64_t shift = 0; shift < bits; shift += digit_bits) {
        std::vector<std::vector<int32_t>> slots(count_blocks(size, part_size),
                                                std::vector<int32_t>(mask + 1));
        for_each_block(size, part_size, threads, [&](int64_t begin, int64_t end) {
            auto& counts = slots[begin / part_size];
            for (int64_t i = begin; i < end; ++i) ++counts[(keys[i] >> shift) & mask];
        });
        int32_t total = 0;
        for (uint64_t digit = 0; digit <= mask; ++digit)
            for (auto& part : slots) {
                const int32_t count = part[digit];
                part[digit] = total;
                total += count;
            }
        for_each_block(size, part_size, threads, [&](int64_t begin, int64_t end) {
            auto& free_slots = slots[begin / part_size];
            for (int64_t i = begin; i < end; ++i) {
                const int32_t slot = free_slots[(keys[i] >> shift) & mask]++;
                next_keys[slot] = keys[i];
                next_order[slot] = order[i];
            }
        });
        order.swap(next_order);
        keys.swap(next_keys);
    }
}

// Packs a cell into one 64-bit key. A cloud too wide for that takes several rounds, z first.
// Returns the sorted keys if one round was enough, since they then tell the cells apart.
std::vector<uint64_t> sort_by_cell(std::vector<int32_t>& order, const Locator& locate,
                                   int threads) {
    const std::pair<Cell, Cell> bounds = locate.bounds();
    const Cell& low = bounds.first;
    int bits[4];
    for (int axis = 0; axis < 4; ++axis) bits[axis] = bits_to_hold(bounds.second[axis] - low[axis]);

    std::vector<uint64_t> keys(order.size());
    for (int last = 4, first = 4; last > 0; last = first) {
        int key_bits = 0;
        while (first > 0 && key_bits + bits[first - 1] <= 64) key_bits += bits[--first];
        for_each_block(order.size(), kBlock, threads, [&](int64_t begin, int64_t end) {
            for (int64_t i = begin; i < end; ++i) {
                const Cell cell = locate(order[i]);
                uint64_t key = 0;
                for (int axis = first; axis < last; ++axis)
                    key = key << bits[axis] | static_cast<uint64_t>(cell[axis] - low[axis]);
                keys[i] = key;
            }
        });
        sort_by_keys(order, keys, key_bits, threads);
        if (first == 0 && last == 4) return keys;
    }
    return {};
}

}  // namespace

Grid::Grid(const Stack& points, double cell_size, int threads) : order(points.size()) {
    const Locator locate(points, cell_size);
    std::iota(order.begin(), order.end(), 0);
    std::vector<uint64_t> keys;
    if (points.size() > 0) keys = sort_by_cell(order, locate, threads);

    std::vector<uint8_t> opens_cell(points.size(), 1);
    for_each_block(points.size(), kBlock, threads, [&](int64_t begin, int64_t end) {
        for (int64_t i = std::max<int64_t>(begin, 1); i < end; ++i)
            opens_cell[i] = keys.empty() ? locate(order[i]) != locate(order[i - 1])
                                         : keys[i] != keys[i - 1];
    });
    starts.resize(std::count(opens_cell.begin(), opens_cell.end(), 1) + 1);
    for (int32_t i = 0, cell = 0; i < points.size(); ++i) {
        starts[cell] = i;
        cell += opens_cell[i];
    }
    starts.back() = static_cast<int32_t>(points.size());
}

std::vector<Cell> locate_cells(const Grid& grid, const Stack& points, double cell_size) {
    std::vector<Cell> cells(grid.size());
    for (int64_t cell = 0, item = 0; cell < grid.size(); ++cell) {
        while (grid.starts[cell] >= points.offsets[item + 1]) ++item;
        cells[cell] = cell_at(item, points.point(grid.order[grid.starts[cell]]), cell_size);
    }
    return cells;
}

}  // namespace kpconv
