// Sixteen lanes with AVX-512: the x86-64-v4 target.
#pragma once

#include <immintrin.h>

#include "operators.h"

namespace opbuild {

typedef float Floats __attribute__((vector_size(64)));
typedef uint32_t Words __attribute__((vector_size(64)));

struct Simd : Operators<Floats, Words> {
  static OPBUILD_INLINE U lane_numbers() { return U{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15}; }
  static OPBUILD_INLINE F sqrt(F x) { return _mm512_sqrt_ps(x); }

  static OPBUILD_INLINE __m256i load16(const void* from) { return _mm256_loadu_si256((const __m256i*)from); }
  static OPBUILD_INLINE void store16(void* to, __m256i x) { _mm256_storeu_si256((__m256i*)to, x); }

  // One permutation of 16-bit words each way, where widening and shifting would take two instructions.
  static OPBUILD_INLINE U load_upper(const void* from) {
    const __m512i source = __m512i(lane_numbers() << 16);
    return U(_mm512_maskz_permutexvar_epi16(0xaaaaaaaa, source, _mm512_castsi256_si512(load16(from))));
  }
  static OPBUILD_INLINE void store_upper(void* to, U x) {
    const __m512i odd_words = __m512i(lane_numbers() * 0x00040004u + 0x00030001u);
    store16(to, _mm512_castsi512_si256(_mm512_permutexvar_epi16(odd_words, __m512i(x))));
  }
  static OPBUILD_INLINE U round_upper(U x) {
    const __mmask16 odd = _mm512_test_epi32_mask(__m512i(x), __m512i(word(0x10000)));
    return U(_mm512_mask_add_epi32(__m512i(x + 0x7fff), odd, __m512i(x), __m512i(word(0x8000))));
  }
  static OPBUILD_INLINE U nearest_halves(U low, U high) {
    return upper_halves(round_upper(low), round_upper(high));
  }
  static OPBUILD_INLINE F load_half(const void* from) { return _mm512_cvtph_ps(load16(from)); }
  static OPBUILD_INLINE void store_half(void* to, F x) {
    store16(to, _mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
  }
};

}  // namespace opbuild
