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
};

}  // namespace opbuild
