// The layers for any processor. The compiler turns these loops into the vectors that it has.
#include "prelude.h"

namespace kpconv::plain {
namespace {

constexpr int kRowsInRegisters = 3, kVectorsInRegisters = 1;
using Vector = std::array<float, kVector>;

template <class Lane>
inline Vector by_lane(const Lane& lane) {
    Vector result;
    for (int i = 0; i < kVector; ++i) result[i] = lane(i);
    return result;
}

inline Vector load(const float* from) {
    return by_lane([&](int i) { return from[i]; });
}
inline void store(float* to, const Vector& a) { std::copy(a.begin(), a.end(), to); }
inline Vector splat(float value) {
    return by_lane([&](int) { return value; });
}
inline Vector add(Vector a, Vector b) {
    return by_lane([&](int i) { return a[i] + b[i]; });
}
inline Vector subtract(Vector a, Vector b) {
    return by_lane([&](int i) { return a[i] - b[i]; });
}
inline Vector multiply(Vector a, Vector b) {
    return by_lane([&](int i) { return a[i] * b[i]; });
}
inline Vector root(Vector a) {
    return by_lane([&](int i) { return std::sqrt(a[i]); });
}

inline Vector multiply_add(Vector a, Vector b, Vector c) {
#ifdef __aarch64__
    return by_lane([&](int i) { return std::fma(a[i], b[i], c[i]); });
#else
    return add(multiply(a, b), c);
#endif
}

inline Vector where_greater(Vector a, Vector b, Vector yes, Vector no) {
    return by_lane([&](int i) { return a[i] > b[i] ? yes[i] : no[i]; });
}

inline Vector larger(Vector a, Vector b) { return where_greater(a, b, a, b); }

inline unsigned bits_greater(Vector a, Vector b) {
    unsigned bits = 0;
    for (int i = 0; i < kVector; ++i) bits |= unsigned{a[i] > b[i]} << i;
    return bits;
}

#include "all.h"

}  // namespace

const Layers kLayers{find_links, assign, run_chain, pool, softmax};

}  // namespace kpconv::plain
