// Eight lanes with AVX2 and F16C: the x86-64-v3 target.
#pragma once

#include "x86.h"

namespace opbuild {

typedef float Floats __attribute__((vector_size(32)));
typedef uint32_t Words __attribute__((vector_size(32)));
typedef uint16_t Halves __attribute__((vector_size(16)));
typedef uint16_t Shorts __attribute__((vector_size(32)));

struct Simd : X86<Floats, Words, Halves, Shorts> {
  static OPBUILD_INLINE U lane_numbers() { return U{0, 1, 2, 3, 4, 5, 6, 7}; }
  static OPBUILD_INLINE U interleaved_lane_numbers() { return U{0, 1, 4, 5, 2, 3, 6, 7}; }

  // The product is exact, so fusing it changes no bit.
  static OPBUILD_INLINE F moved_outward(F x, U count, F unit) {
    __asm__("vpsignd %2, %1, %0" : "=x"(count) : "x"(count), "x"(x));
    __asm__("vfmadd231ps %2, %1, %0" : "+x"(x) : "x"(from_signed(count)), "x"(unit));
    return x;
  }

  static OPBUILD_INLINE void store_upper(void* to, U x) {
    Halves last_four, all;
    __asm__("vextracti128 $1, %1, %0" : "=x"(last_four) : "x"(x >> 16));
    __asm__("vpackusdw %2, %x1, %0" : "=x"(all) : "x"(x >> 16), "x"(last_four));
    store16(to, all);
  }

  // The lower half of each word of `low`, under the upper half of that of `high`.
  static OPBUILD_INLINE U blend(U low, U high) {
    __asm__("vpblendw $0xaa, %2, %1, %0" : "=x"(low) : "x"(low), "x"(high));
    return low;
  }
  // Shifts by bytes run on another port than the arithmetic, which is the limit.
  static OPBUILD_INLINE U upper_halves(U low, U high) {
    __asm__("vpsrldq $2, %1, %0" : "=x"(low) : "x"(low));
    return blend(low, high);
  }
  static OPBUILD_INLINE U lower_halves(U low, U high) {
    __asm__("vpslldq $2, %1, %0" : "=x"(high) : "x"(high));
    return blend(low, high);
  }
  static OPBUILD_INLINE U nearest_halves(U low, U high) {
    return with_carries(upper_halves(low, high), lower_halves(low, high));
  }
};

}  // namespace opbuild
