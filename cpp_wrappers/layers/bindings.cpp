// The layers as Python sees them. kpconv/nn/plan.py sees to it that shapes and indices fit each
// other.
#include <limits>
#include <string>

#include "../arrays.h"
#include "../parallel.h"
#include "layers.h"

#if defined(KPCONV_X86) && defined(_MSC_VER)
#include <intrin.h>
#endif

namespace kpconv {
namespace {

constexpr int64_t kRowsInABlock = 2400;

// The instruction sets that this processor runs, the widest first.
std::vector<std::pair<std::string, const Layers*>> supported() {
    std::vector<std::pair<std::string, const Layers*>> sets;
#ifdef KPCONV_X86
#ifdef _MSC_VER
    int basic[4], extended[4];
    __cpuid(basic, 1);
    __cpuidex(extended, 7, 0);
    const auto saved = basic[2] >> 27 & 1 ? _xgetbv(0) : 0;  // the registers that the system keeps
    const bool has_avx2 = (saved & 6) == 6 && (basic[2] >> 12 & 1) && (extended[1] >> 5 & 1);
    const bool has_avx512 = (saved & 0xe6) == 0xe6 && (extended[1] >> 16 & 1);
#else
    const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
    const bool has_avx512 = __builtin_cpu_supports("avx512f");
#endif
    if (has_avx512) sets.emplace_back("avx512", &avx512::kLayers);
    if (has_avx2) sets.emplace_back("avx2", &avx2::kLayers);
#endif
    sets.emplace_back("plain", &plain::kLayers);
    return sets;
}

using Indices = Array<int32_t>;
using Floats = Array<float>;
using LevelArrays = std::tuple<Array<double>, Indices, Indices>;  // xyz, starts, supports
using KernelArrays = std::tuple<Floats, float>;                   // points, extent
using AssignmentArrays = std::tuple<Array<uint8_t>, Floats>;
using LayerArrays = std::tuple<Floats, Floats, int64_t, float, bool>;

Level as_level(const LevelArrays& arrays) {
    const auto& [xyz, starts, supports] = arrays;
    return {xyz.data(), xyz.shape(0), starts.data(), supports.data()};
}

Kernel as_kernel(const KernelArrays& arrays) {
    const auto& [points, extent] = arrays;
    return {points.data(), points.shape(0), extent};
}

// Uninitialised. It starts on a cache line, so that no vector straddles two.
Floats new_floats(py::ssize_t rows, py::ssize_t width) {
    Floats room(rows * width + kVector);
    return Floats({rows, width}, aligned(room.mutable_data()), room);
}

template <class Work>
void for_each_part(const Indices& rows, int threads, const Work& work) {
    const Rows all{rows.data(), rows.size()};
    const py::gil_scoped_release released;
    for_each_block(all.size, kRowsInABlock, threads, [&](int64_t begin, int64_t end) {
        work(Rows{all.indices + begin, end - begin});
    });
}

py::tuple find_links(const Layers& layers, const Array<double>& xyz, double radius,
                     std::optional<int64_t> limit) {
    const double* points = xyz.data();
    const int64_t size = xyz.shape(0);
    Links links =
        without_gil([&] { return layers.find_links(points, size, radius, limit.value_or(size)); });
    return py::make_tuple(to_array(std::move(links.starts)), to_array(std::move(links.supports)));
}

// A mask of the points that those at `rows` are linked to.
Array<bool> linked_to(const Layers&, const LevelArrays& arrays, const Indices& rows) {
    const Level level = as_level(arrays);
    Array<bool> mask(level.size);
    bool* marks = mask.mutable_data();
    std::fill_n(marks, level.size, false);
    for_each_part(rows, 1, [&](Rows part) {
        for (int64_t i = 0, first = 0; i < part.size; first = ++i) {
            while (i + 1 < part.size && part.indices[i + 1] == part.indices[i] + 1) ++i;
            const int32_t end = level.starts[part.indices[i] + 1];
            for (int32_t link = level.starts[part.indices[first]]; link < end; ++link)
                marks[level.supports[link]] = true;
        }
    });
    return mask;
}

AssignmentArrays assign(const Layers& layers, const LevelArrays& level, const KernelArrays& kernel,
                        const Indices& rows, int threads) {
    Array<uint8_t> nearest(std::get<2>(level).size());
    Floats strengths(nearest.size());
    const Assignment out{nearest.mutable_data(), strengths.mutable_data()};
    const Level points = as_level(level);
    const Kernel places = as_kernel(kernel);
    for_each_part(rows, threads, [&](Rows part) { layers.assign(points, places, part, out); });
    return {nearest, strengths};
}

Floats run_chain(const Layers& layers, const Floats& x, const std::vector<LayerArrays>& weights,
                 const Indices& rows, int threads, const std::optional<Floats>& shortcut,
                 const std::optional<Indices>& shortcut_rows,
                 const std::optional<LevelArrays>& level, const std::optional<KernelArrays>& kernel,
                 int64_t channels, std::optional<AssignmentArrays> assignment) {
    Chain chain{};
    chain.x = x.data(), chain.x_width = x.shape(1), chain.channels = channels;
    for (const auto& [matrix, bias, inputs, slope, takes_shortcut] : weights)
        chain.layers.push_back(
            {matrix.data(), bias.data(), inputs, bias.size(), slope, takes_shortcut});
    if (shortcut) chain.shortcut = shortcut->data();
    if (shortcut_rows) chain.shortcut_rows = shortcut_rows->data();
    if (level) chain.level = as_level(*level);
    if (kernel) chain.start = Chain::Start::kKPConv, chain.kernel = as_kernel(*kernel);
    if (assignment) {
        chain.start = Chain::Start::kDepthwise;
        auto& [nearest, strengths] = *assignment;
        chain.assignment = {nearest.mutable_data(), strengths.mutable_data()};
    }
    Floats result = new_floats(x.shape(0), chain.layers.back().outputs);
    float* out = result.mutable_data();
    for_each_part(rows, threads, [&](Rows part) { layers.run_chain(chain, part, out); });
    return result;
}

// The maximum of those `rows` that have each parent.
Floats pool(const Layers& layers, const Floats& x, const Indices& parents, const Indices& rows,
            py::ssize_t size) {
    const py::ssize_t width = x.shape(1);
    Floats result = new_floats(size, width);
    float* out = result.mutable_data();
    without_gil([&] { std::fill_n(out, size * width, -std::numeric_limits<float>::infinity()); });
    const float* values = x.data();
    const int32_t* targets = parents.data();
    for_each_part(rows, 1, [&](Rows part) { layers.pool(values, width, targets, part, out); });
    return result;
}

// The rows of `logits` may be padded.
Floats softmax(const Layers& layers, const py::array_t<float>& logits,
               const std::vector<int>& groups) {
    const py::ssize_t size = logits.shape(0), stride = logits.strides(0) / sizeof(float);
    Floats result({size, static_cast<py::ssize_t>(groups.size())});
    const float* values = logits.data();
    float* out = result.mutable_data();
    without_gil([&] { layers.softmax(values, size, stride, groups, out); });
    return result;
}

}  // namespace

void bind_layers(py::module_ module) {
    py::class_<Layers>(module, "Layers")
        .def("find_links", &find_links, "xyz"_a, "radius"_a, "limit"_a)
        .def("linked_to", &linked_to, "level"_a, "rows"_a)
        .def("assign", &assign, "level"_a, "kernel"_a, "rows"_a, "threads"_a)
        .def("run_chain", &run_chain, "x"_a, "layers"_a, "rows"_a, "threads"_a,
             "shortcut"_a = py::none(), "shortcut_rows"_a = py::none(), "level"_a = py::none(),
             "kernel"_a = py::none(), "channels"_a = 0, "assignment"_a = py::none())
        .def("pool", &pool, "x"_a, "parents"_a, "rows"_a, "size"_a)
        .def("softmax", &softmax, "logits"_a, "groups"_a);
    module.def("new_floats", &new_floats, "rows"_a, "width"_a);
    py::dict sets;
    for (const auto& [name, layers] : supported())
        sets[name.c_str()] = py::cast(layers, py::return_value_policy::reference);
    module.attr("LAYERS") = sets;
}

}  // namespace kpconv
