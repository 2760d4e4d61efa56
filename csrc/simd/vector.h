// The operations that the compilers' vector types have in common, and a plain float lacks.
#pragma once

#include "operators.h"

namespace opbuild {

template <class Floats, class Words>
struct Vector : Operators<Floats, Words> {
  using F = Floats;
  using U = Words;
  using Signed = decltype(F{} < F{});

  static OPBUILD_INLINE U shift_right_signed(U x, int count) { return U(Signed(x) >> count); }
  static OPBUILD_INLINE F from_signed(U x) { return __builtin_convertvector(Signed(x), F); }
  static OPBUILD_INLINE U to_signed(F x) { return U(__builtin_convertvector(x, Signed)); }
  // Adds `count` times `unit`, a power of two, to the magnitude of `x`.
  static OPBUILD_INLINE F moved_outward(F x, U count, F unit) {
    return x + from_signed(count) * F(U(unit) | (U(x) & 0x80000000u));
  }

  // Together these widen the 16-bit halves of four words to a lane each, in their order in memory. A wider
  // vector does that for each four words apart, so its words must be laid out as these numbers say.
  static OPBUILD_INLINE U interleaved_lane_numbers() { return U{0, 1, 2, 3}; }
  static OPBUILD_INLINE U first_halves(U x) { return U{x[0], x[0] >> 16, x[1], x[1] >> 16} & 0xffff; }
  static OPBUILD_INLINE U last_halves(U x) { return U{x[2], x[2] >> 16, x[3], x[3] >> 16} & 0xffff; }
};

}  // namespace opbuild
