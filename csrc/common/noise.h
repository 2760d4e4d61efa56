// The random bits of stochastic rounding. They come from a counter, so nothing is carried from one element,
// thread or step to the next.
#pragma once

#include "storage.h"

namespace opbuild {

// With a single round of mixing, elements at certain distances from each other would be rounded alike.
template <class V>
OPBUILD_INLINE typename V::U mixed(uint32_t counter, typename V::U offsets) {
  constexpr uint32_t kStride = 0x9e3779b1u;
  typename V::U x = V::word_add(V::changing_word(counter * kStride), V::word_mul(offsets, V::word(kStride)));
  x = V::word_mul(V::word_xor(x, V::shift_right(x, 16)), V::word(0x7feb352du));
  return V::word_mul(V::word_xor(x, V::shift_right(x, 15)), V::word(0x846ca68bu));
}

// Gives each lane 16 random bits. An even element and the next one each take half of a mixed word. `key +
// first` is an even key plus the first lane's element, which in a vector is even. The two kinds of pair get
// the same bits for half the mixing.
template <class V>
OPBUILD_INLINE typename V::U noise_at(uint32_t key, uint32_t first) {
  const uint32_t counter = key + first;
  if constexpr (kIsEvenAndOdd<V>) {
    const auto word = mixed<typename V::Half>(counter, V::Half::lane_numbers() * 2);
    return {word & 0xffff, word >> 16};
  } else if constexpr (kIsPair<V>) {
    using Half = typename V::Half;
    const auto word = mixed<Half>(counter, Half::interleaved_lane_numbers() * 2);
    return {Half::first_halves(word), Half::last_halves(word)};
  } else {
    // This is `counter & ~1`, in a form in which CUDA's compiler sees that two elements have the same word.
    const uint32_t pair = (key & ~1u) + (((key & 1) + first) & ~1u);
    const typename V::U word = mixed<V>(pair, V::word_and(V::lane_numbers(), V::word(~1u)));
    const typename V::U is_odd = V::word_and(V::word_add(V::lane_numbers(), V::word(counter)), V::word(1));
    return V::word_and(V::swap_halves_if(is_odd, word), V::word(0xffff));
  }
}

}  // namespace opbuild
