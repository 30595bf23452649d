// The layers of a network in prediction. kpconv/nn/plan.py strings them together.
//
// A row's result depends on its inputs alone: not on its place among the rows, on the threads, or
// on where the coordinates' origin is. That is why any cut into tiles gives the same labels.
#pragma once

#include <cstdint>
#include <vector>

namespace kpconv {

constexpr int kVector = 16;  // floats. The widths of features are multiples of it.

// The first start of a cache line, which is less than a vector on.
inline float* aligned(float* floats) {
    return floats + (0 - reinterpret_cast<uintptr_t>(floats)) / sizeof(float) % kVector;
}

// The neighbours of each point, end to end: point i has supports[starts[i]] to [starts[i + 1]].
struct Links {
    std::vector<int32_t> starts, supports;
};

struct Level {
    const double* xyz;  // [size, 3]
    int64_t size;
    const int32_t *starts, *supports;  // as in Links
};

struct Kernel {
    const float* points;  // [size, 3]
    int64_t size;
    float extent;
};

struct Rows {
    const int32_t* indices;
    int64_t size;
};

// For each link: the nearest kernel point, and its influence.
struct Assignment {
    uint8_t* nearest;
    float* strengths;
};

// A layer with its norm folded in, and the slope of the leaky ReLU that follows it.
struct Layer {
    // [outputs / 16, inputs, 16]. A KPConv has K inputs for each channel that it sums, and any
    // more are the query's own row. Depthwise: [K, outputs].
    const float* weights;
    const float* bias;
    int64_t inputs, outputs;
    float slope;
    bool takes_shortcut;  // before its activation
};

// Layers that run on a few dozen rows at a time, so that only the last one's result goes to memory.
struct Chain {
    enum class Start { kLinear, kKPConv, kDepthwise } start;  // what the first layer is
    std::vector<Layer> layers;
    const float* x;
    int64_t x_width;
    const float* shortcut;
    const int32_t* shortcut_rows;  // null if each row takes its own
    Level level;                   // for either convolution
    Kernel kernel;                 // for a KPConv; of 16 points at most
    int64_t channels;              // that a KPConv sums
    Assignment assignment;         // for a depthwise layer
};

// All of it is compiled once for each instruction set. Outputs are written at `rows` only.
struct Layers {
    Links (*find_links)(const double* xyz, int64_t size, double radius, int64_t limit);
    void (*assign)(const Level& level, const Kernel& kernel, Rows rows, Assignment out);
    void (*run_chain)(const Chain& chain, Rows rows, float* out);
    // `out` must start at minus infinity.
    void (*pool)(const float* x, int64_t width, const int32_t* parents, Rows rows, float* out);
    // Of `size` rows of logits, `stride` floats apart. A class adds up the next `groups[c]` of
    // them.
    void (*softmax)(const float* logits, int64_t size, int64_t stride,
                    const std::vector<int>& groups, float* out);
};

namespace plain {
extern const Layers kLayers;
}
#if defined(__x86_64__) || defined(_M_X64)
#define KPCONV_X86
namespace avx2 {
extern const Layers kLayers;
}
namespace avx512 {
extern const Layers kLayers;
}
#endif

}  // namespace kpconv
