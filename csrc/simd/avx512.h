// Sixteen lanes with AVX-512: the x86-64-v4 target.
#pragma once

#include "x86.h"

namespace opbuild {

typedef float Floats __attribute__((vector_size(64)));
typedef uint32_t Words __attribute__((vector_size(64)));
typedef uint16_t Halves __attribute__((vector_size(32)));
typedef uint16_t Shorts __attribute__((vector_size(64)));

struct Simd : X86<Floats, Words, Halves, Shorts> {
  static OPBUILD_INLINE U lane_numbers() { return U{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15}; }
  static OPBUILD_INLINE U interleaved_lane_numbers() {
    return U{0, 1, 8, 9, 2, 3, 10, 11, 4, 5, 12, 13, 6, 7, 14, 15};
  }

  // One permutation of 16-bit words, where shifting and narrowing would take two instructions.
  static OPBUILD_INLINE void store_upper(void* to, U x) {
    const U odd_words = lane_numbers() * 0x00040004u + 0x00030001u;
    Halves upper;
    __asm__("vpermw %2, %1, %g0" : "=v"(upper) : "v"(odd_words), "v"(x));
    store16(to, upper);
  }
  static OPBUILD_INLINE U nearest_halves(U low, U high) {
    return with_carries(upper_halves(low, high), (low & 0xffff) | high << 16);
  }
};

}  // namespace opbuild
