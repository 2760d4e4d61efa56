// Two vectors that act as one of twice the width. A loop over pairs has half the branches and counting.
#pragma once

#include "operators.h"

namespace opbuild {

// The first vector holds the first half of a run of elements.
template <class V>
struct Pair {
  using Half = V;
  struct F {
    typename V::F first, second;
  };
  struct U {
    typename V::U first, second;
  };
  static constexpr int kMaxLanes = 2 * V::kMaxLanes;
  static OPBUILD_INLINE int lanes() { return kMaxLanes; }
  static OPBUILD_INLINE U lane_numbers() { return {V::lane_numbers(), V::lane_numbers() + V::kMaxLanes}; }
  static OPBUILD_INLINE U word(uint32_t x) { return {V::word(x), V::word(x)}; }
  static OPBUILD_INLINE F splat(float x) { return {V::splat(x), V::splat(x)}; }
  static OPBUILD_INLINE U shift_left(U x, int count) { return {x.first << count, x.second << count}; }
  static OPBUILD_INLINE U shift_right(U x, int count) { return {x.first >> count, x.second >> count}; }
  static OPBUILD_INLINE U shift_right_signed(U x, int count) {
    return {V::shift_right_signed(x.first, count), V::shift_right_signed(x.second, count)};
  }
  static OPBUILD_INLINE TwoWords largest_of_each(U x, U y) {
    return V::largest_of_each(V::word_max(x.first, x.second), V::word_max(y.first, y.second));
  }

#define OPBUILD_ACCESS_BOTH(Lanes, load, store, Element)                    \
  static OPBUILD_INLINE Lanes load(const void* from) {                      \
    return {V::load(from), V::load((const Element*)from + V::kMaxLanes)};   \
  }                                                                         \
  static OPBUILD_INLINE void store(void* to, Lanes x) {                     \
    V::store(to, x.first), V::store((Element*)to + V::kMaxLanes, x.second); \
  }
  OPBUILD_ACCESS_BOTH(F, load, store, float)
  OPBUILD_ACCESS_BOTH(F, load_half, store_half, uint16_t)
  OPBUILD_ACCESS_BOTH(U, load_upper, store_upper, uint16_t)
#undef OPBUILD_ACCESS_BOTH
  static OPBUILD_INLINE void store_half_toward_zero(void* to, F x) {
    V::store_half_toward_zero(to, x.first), V::store_half_toward_zero((uint16_t*)to + V::kMaxLanes, x.second);
  }

#define OPBUILD_ON_BOTH(Result, name)                   \
  template <class... Pairs>                             \
  static OPBUILD_INLINE Result name(Pairs... x) {       \
    return {V::name(x.first...), V::name(x.second...)}; \
  }
  OPBUILD_ON_BOTH(U, bits)
  OPBUILD_ON_BOTH(F, from_bits)
  OPBUILD_ON_BOTH(F, add)
  OPBUILD_ON_BOTH(F, sub)
  OPBUILD_ON_BOTH(F, mul)
  OPBUILD_ON_BOTH(F, div)
  OPBUILD_ON_BOTH(F, sqrt)
  OPBUILD_ON_BOTH(F, abs)
  OPBUILD_ON_BOTH(F, finite)
  OPBUILD_ON_BOTH(F, larger)
  OPBUILD_ON_BOTH(F, larger_size)
  OPBUILD_ON_BOTH(F, moved_outward)
  OPBUILD_ON_BOTH(F, zero_if_less)
  OPBUILD_ON_BOTH(U, unless_nan)
  OPBUILD_ON_BOTH(F, if_equal)
  OPBUILD_ON_BOTH(U, round_upper)
  OPBUILD_ON_BOTH(U, word_mul)
  OPBUILD_ON_BOTH(U, word_add)
  OPBUILD_ON_BOTH(U, word_and)
  OPBUILD_ON_BOTH(U, word_xor)
  OPBUILD_ON_BOTH(U, word_max)
  OPBUILD_ON_BOTH(F, from_signed)
  OPBUILD_ON_BOTH(U, to_signed)
  OPBUILD_ON_BOTH(U, swap_halves_if)
#undef OPBUILD_ON_BOTH
};

// The first vector holds the even elements of a run of bf16, and the second the odd ones.
//
// A 32-bit lane of memory holds two neighbours, and a shift or a mask makes an fp32 of either with no move
// across lanes. Arrays of other dtypes are not loaded in that order, so this serves only where all are bf16,
// or codes.
template <class V>
struct EvenAndOdd : Pair<V> {
  using U = typename Pair<V>::U;

  static OPBUILD_INLINE U lane_numbers() { return {V::lane_numbers() * 2, V::lane_numbers() * 2 + 1}; }
  static OPBUILD_INLINE U load_upper(const void* from) {
    const typename V::U both = V::bits(V::load(from));
    return {both << 16, both & 0xffff0000u};
  }
  static OPBUILD_INLINE void store_upper(void* to, U x) {
    V::store(to, V::from_bits(V::upper_halves(x.first, x.second)));
  }
  static OPBUILD_INLINE void store_nearest(void* to, U x) {
    V::store(to, V::from_bits(V::nearest_halves(x.first, x.second)));
  }
};

}  // namespace opbuild
