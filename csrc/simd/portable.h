// Four lanes in the compiler's generic vectors: the x86-64 and generic targets.
#pragma once

#include "scalar.h"
#include "vector.h"

namespace opbuild {

typedef float Floats __attribute__((vector_size(16)));
typedef uint32_t Words __attribute__((vector_size(16)));

struct Simd : Vector<Floats, Words> {
  static OPBUILD_INLINE U lane_numbers() { return U{0, 1, 2, 3}; }
  static OPBUILD_INLINE TwoWords largest_of_each(U x, U y) {
    const U both = word_max(U{x[0], y[0], x[1], y[1]}, U{x[2], y[2], x[3], y[3]});
    return {Scalar::word_max(both[0], both[2]), Scalar::word_max(both[1], both[3])};
  }
  static OPBUILD_INLINE F sqrt(F x) {
#ifdef __SSE__
    return __builtin_ia32_sqrtps(x);
#else
    return F{Scalar::sqrt(x[0]), Scalar::sqrt(x[1]), Scalar::sqrt(x[2]), Scalar::sqrt(x[3])};
#endif
  }
  static OPBUILD_INLINE U load_upper(const void* from) {
    const uint16_t* x = static_cast<const uint16_t*>(from);
    return U{x[0], x[1], x[2], x[3]} << 16;
  }
  static OPBUILD_INLINE void store_upper(void* to, U x) {
    for (int i = 0; i < 4; ++i) static_cast<uint16_t*>(to)[i] = uint16_t(x[i] >> 16);
  }
  static __attribute__((noinline)) F load_half(const void* from) {
    const uint16_t* x = static_cast<const uint16_t*>(from);
    return F{Scalar::widen(x[0]), Scalar::widen(x[1]), Scalar::widen(x[2]), Scalar::widen(x[3])};
  }
  static __attribute__((noinline)) void store_half(void* to, F x) {
    for (int i = 0; i < 4; ++i) static_cast<uint16_t*>(to)[i] = Scalar::narrow(x[i]);
  }
  static __attribute__((noinline)) void store_half_toward_zero(void* to, F x) {
    for (int i = 0; i < 4; ++i) static_cast<uint16_t*>(to)[i] = Scalar::narrow_toward_zero(x[i]);
  }
};

}  // namespace opbuild
