// What AVX2 and AVX-512 share. Instructions that C++ has no operator for are written out, because reading
// <immintrin.h> would take a quarter of the whole build.
#pragma once

#include "vector.h"

// An operand that may come straight from memory. clang, given that choice, would always put it there.
#ifdef __clang__
#define OPBUILD_SOURCE "v"
#else
#define OPBUILD_SOURCE "vm"
#endif

namespace opbuild {

// Halves has one 16-bit number for each lane, and Shorts has two.
template <class Floats, class Words, class Halves, class Shorts>
struct X86 : Vector<Floats, Words> {
  using F = Floats;
  using U = Words;

#ifdef OPBUILD_8BIT
  // Those loops have more constants than registers. gcc would make each anew at every use, on a port that the
  // arithmetic needs. One that it cannot see through is kept in memory instead.
  static OPBUILD_INLINE U word(uint32_t x) {
    U all = U{} + x;
    __asm__("" : "+v"(all));
    return all;
  }
#endif

  // By way of memory, which takes no port that the arithmetic needs.
  static OPBUILD_INLINE U changing_word(uint32_t x) {
    U all;
    __asm__("vpbroadcastd %1, %0" : "=v"(all) : "m"(x));
    return all;
  }

  static OPBUILD_INLINE F sqrt(F x) {
    __asm__("vsqrtps %1, %0" : "=v"(x) : "v"(x));
    return x;
  }

  static OPBUILD_INLINE F larger(F a, F b) {
    __asm__("vmaxps %2, %1, %0" : "=v"(a) : "v"(a), OPBUILD_SOURCE(b));
    return a;
  }
  static OPBUILD_INLINE bool may_have_nan(F a, F b) {
    if constexpr (sizeof a == 64) {
      uint16_t lanes;
      __asm__("vcmpunordps %2, %1, %0" : "=k"(lanes) : "v"(a), "v"(b));
      return lanes;
    } else {
      uint32_t lanes;
      __asm__("vcmpunordps %2, %1, %0" : "=x"(a) : "x"(a), "x"(b));
      __asm__("vmovmskps %1, %0" : "=r"(lanes) : "x"(a));
      return lanes;
    }
  }
  static OPBUILD_INLINE F larger_size(F size, F x) {
    if constexpr (sizeof x < 64) return larger(size, X86::abs(x));
    __asm__("vrangeps $0x0b, %2, %1, %0" : "=v"(size) : "v"(size), "v"(x));
    return size;
  }

  // Both searches share one vector: the first has its even lanes, and the second the odd ones.
  static OPBUILD_INLINE TwoWords largest_of_each(U first, U second) {
    U x, other;
    __asm__("vpunpckldq %2, %1, %0" : "=v"(x) : "v"(first), "v"(second));
    __asm__("vpunpckhdq %2, %1, %0" : "=v"(other) : "v"(first), "v"(second));
    x = X86::word_max(x, other);
    if constexpr (sizeof x == 64) {
      __asm__("vshufi32x4 $0x4e, %1, %1, %0" : "=v"(other) : "v"(x));
      x = X86::word_max(x, other);
      __asm__("vshufi32x4 $0xb1, %1, %1, %0" : "=v"(other) : "v"(x));
    } else {
      __asm__("vpermq $0x4e, %1, %0" : "=v"(other) : "v"(x));
    }
    x = X86::word_max(x, other);
    __asm__("vpshufd $0x4e, %1, %0" : "=v"(other) : "v"(x));
    x = X86::word_max(x, other);
    return {x[0], x[1]};
  }

  static OPBUILD_INLINE Halves load16(const void* from) {
    typedef Halves Unaligned __attribute__((aligned(2), may_alias));
    return *static_cast<const Unaligned*>(from);
  }
  static OPBUILD_INLINE void store16(void* to, Halves x) { OPBUILD_MEMCPY(to, &x, sizeof x); }

  static OPBUILD_INLINE U load_upper(const void* from) {
    U x;
    __asm__("vpmovzxwd %1, %0" : "=v"(x) : OPBUILD_SOURCE(load16(from)));
    return x << 16;
  }
  static OPBUILD_INLINE F load_half(const void* from) {
    F x;
    __asm__("vcvtph2ps %1, %0" : "=v"(x) : OPBUILD_SOURCE(load16(from)));
    return x;
  }
  static OPBUILD_INLINE void store_half(void* to, F x) {
    Halves nearest;
    __asm__("vcvtps2ph $0, %1, %0" : "=v"(nearest) : "v"(x));
    store16(to, nearest);
  }
  static OPBUILD_INLINE void store_half_toward_zero(void* to, F x) {
    Halves cut;
    __asm__("vcvtps2ph $3, %1, %0" : "=v"(cut) : "v"(x));
    store16(to, cut);
  }

  static OPBUILD_INLINE U first_halves(U x) {
    __asm__("vpunpcklwd %2, %1, %0" : "=v"(x) : "v"(x), OPBUILD_SOURCE(U{}));
    return x;
  }
  static OPBUILD_INLINE U last_halves(U x) {
    __asm__("vpunpckhwd %2, %1, %0" : "=v"(x) : "v"(x), OPBUILD_SOURCE(U{}));
    return x;
  }

  // Rounds twice as many values as there are lanes. A cut-off half carries if it is above 0x8000, or just
  // that and what is kept is odd.
  static OPBUILD_INLINE U with_carries(U kept, U cut) {
    Shorts lowered;  // by one where `kept` is even, but not below zero
    __asm__("vpsubusw %2, %1, %0" : "=v"(lowered) : "v"(cut), "v"(~kept & 0x00010001u));
    return U(Shorts(kept) + (lowered >> 15));
  }
};

}  // namespace opbuild
