// The layers with AVX-512, where a vector is one register.
#include "prelude.h"

#ifdef KPCONV_X86
KPCONV_BEGIN_TARGET("avx512f,avx2,fma")
namespace kpconv::avx512 {
namespace {

constexpr int kRowsInRegisters = 4, kVectorsInRegisters = 4;
using Vector = __m512;

inline Vector load(const float* from) { return _mm512_loadu_ps(from); }
inline void store(float* to, Vector a) { _mm512_storeu_ps(to, a); }
inline Vector splat(float value) { return _mm512_set1_ps(value); }
inline Vector add(Vector a, Vector b) { return _mm512_add_ps(a, b); }
inline Vector subtract(Vector a, Vector b) { return _mm512_sub_ps(a, b); }
inline Vector multiply(Vector a, Vector b) { return _mm512_mul_ps(a, b); }
inline Vector root(Vector a) { return _mm512_sqrt_ps(a); }
inline Vector multiply_add(Vector a, Vector b, Vector c) { return _mm512_fmadd_ps(a, b, c); }
inline Vector where_greater(Vector a, Vector b, Vector yes, Vector no) {
    return _mm512_mask_blend_ps(_mm512_cmp_ps_mask(a, b, _CMP_GT_OQ), no, yes);
}
inline Vector larger(Vector a, Vector b) { return _mm512_max_ps(a, b); }
inline unsigned bits_greater(Vector a, Vector b) { return _mm512_cmp_ps_mask(a, b, _CMP_GT_OQ); }

#include "all.h"

}  // namespace

const Layers kLayers{find_links, assign, run_chain, pool, softmax};

}  // namespace kpconv::avx512
KPCONV_END_TARGET
#endif
