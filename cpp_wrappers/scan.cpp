#include "scan.h"

#include <algorithm>

// One build serves every x86 processor: the loader picks the widest version that can run.
#if defined(__x86_64__) && defined(__GLIBC__) && !defined(__clang__)
#include <immintrin.h>
#define KPCONV_X86_VERSIONS
#define KPCONV_VECTORISED __attribute__((target_clones("avx512f", "avx2", "default")))
#else
#define KPCONV_VECTORISED
#endif

namespace kpconv {
namespace {

KPCONV_VECTORISED
int64_t select_anywhere(const Candidates& from, const double* query, double squared_radius,
                        double* __restrict distances, int32_t* __restrict indices) {
    const double qx = query[0], qy = query[1], qz = query[2];
    for (int64_t i = 0; i < from.count; ++i) {
        const double dx = from.x[i] - qx, dy = from.y[i] - qy, dz = from.z[i] - qz;
        distances[i] = dx * dx + dy * dy + dz * dz;
    }
    int64_t kept = 0;
    for (int64_t i = 0; i < from.count; ++i) {
        const double distance = distances[i];
        distances[kept] = distance;
        indices[kept] = from.indices[i];
        kept += distance <= squared_radius;
    }
    return kept;
}

#ifdef KPCONV_X86_VERSIONS
// No compiler turns the second loop above into AVX-512's compress instruction.
__attribute__((target("avx512f,avx512vl,popcnt")))
int64_t select_avx512(const Candidates from, const double* query, double squared_radius,
                      double* distances, int32_t* indices) {
    const double qx = query[0], qy = query[1], qz = query[2];
    int64_t kept = 0;
    for (int64_t i = 0; i < from.count; i += kLanes) {
        const __m512d dx = _mm512_loadu_pd(from.x + i) - qx, dy = _mm512_loadu_pd(from.y + i) - qy,
                      dz = _mm512_loadu_pd(from.z + i) - qz;
        const __m512d squared = dx * dx + dy * dy + dz * dz;
        const __mmask8 real = (1 << std::min<int64_t>(from.count - i, kLanes)) - 1;
        const __mmask8 near =
            _mm512_mask_cmp_pd_mask(real, squared, _mm512_set1_pd(squared_radius), _CMP_LE_OQ);
        const __m256i own = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(from.indices + i));
        _mm512_storeu_pd(distances + kept, _mm512_mask_compress_pd(squared, near, squared));
        _mm256_storeu_si256(reinterpret_cast<__m256i*>(indices + kept),
                            _mm256_mask_compress_epi32(own, near, own));
        kept += __builtin_popcount(near);
    }
    return kept;
}
#endif

}  // namespace

int64_t select_within(const Candidates& candidates, const double* query, double squared_radius,
                      double* distances, int32_t* indices) {
#ifdef KPCONV_X86_VERSIONS
    if (__builtin_cpu_supports("avx512vl"))
        return select_avx512(candidates, query, squared_radius, distances, indices);
#endif
    return select_anywhere(candidates, query, squared_radius, distances, indices);
}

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

}  // namespace kpconv
