// Eight lanes with AVX2 and F16C: the x86-64-v3 target.
#pragma once

#include <immintrin.h>

#include "operators.h"

namespace opbuild {

typedef float Floats __attribute__((vector_size(32)));
typedef uint32_t Words __attribute__((vector_size(32)));

struct Simd : Operators<Floats, Words> {
  static OPBUILD_INLINE U lane_numbers() { return U{0, 1, 2, 3, 4, 5, 6, 7}; }
  static OPBUILD_INLINE F sqrt(F x) { return _mm256_sqrt_ps(x); }

  static OPBUILD_INLINE __m128i load16(const void* from) { return _mm_loadu_si128((const __m128i*)from); }
  static OPBUILD_INLINE void store16(void* to, __m128i x) { _mm_storeu_si128((__m128i*)to, x); }

  static OPBUILD_INLINE U load_upper(const void* from) {
    return U(_mm256_cvtepu16_epi32(load16(from))) << 16;
  }
  static OPBUILD_INLINE void store_upper(void* to, U x) {
    const __m256i low = __m256i(x >> 16);
    store16(to, _mm_packus_epi32(_mm256_castsi256_si128(low), _mm256_extracti128_si256(low, 1)));
  }
  static OPBUILD_INLINE U upper_halves(U low, U high) {
    return U(_mm256_blend_epi16(__m256i(low >> 16), __m256i(high), 0xaa));
  }
  // Rounds all sixteen at once. A cut-off half carries if it is above 0x8000, or just that and the rest is
  // odd.
  static OPBUILD_INLINE U nearest_halves(U low, U high) {
    const __m256i kept = _mm256_blend_epi16(_mm256_srli_si256(__m256i(low), 2), __m256i(high), 0xaa);
    const __m256i cut = _mm256_blend_epi16(__m256i(low), _mm256_slli_si256(__m256i(high), 2), 0xaa);
    const __m256i is_even = _mm256_andnot_si256(kept, _mm256_set1_epi16(1));
    return U(_mm256_add_epi16(kept, _mm256_srli_epi16(_mm256_subs_epu16(cut, is_even), 15)));
  }
  static OPBUILD_INLINE F load_half(const void* from) { return _mm256_cvtph_ps(load16(from)); }
  static OPBUILD_INLINE void store_half(void* to, F x) {
    store16(to, _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
  }
};

}  // namespace opbuild
