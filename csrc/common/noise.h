// The random bits of stochastic rounding. They come from a counter, so nothing is carried from one element,
// thread or step to the next.
#pragma once

#include "storage.h"

namespace opbuild {

// With a single round of mixing, elements at certain distances from each other would be rounded alike.
template <class V>
OPBUILD_INLINE typename V::U mixed(typename V::U x) {
  x = V::word_mul(V::word_xor(x, V::shift_right(x, 16)), V::word(0x7feb352du));
  return V::word_mul(V::word_xor(x, V::shift_right(x, 15)), V::word(0x846ca68bu));
}

constexpr uint32_t kNoiseStride = 0x9e3779b1u;

// 16 random bits for each lane. An even element and the next one get the two halves of one mixed word.
// `counter` is a key plus the first lane's element. For a vector, both are even.
template <class V>
struct Noise {
  static OPBUILD_INLINE typename V::U at(uint32_t counter) {
    const typename V::U pairs =
        V::word_mul(V::word_and(V::lane_numbers(), V::word(~1u)), V::word(kNoiseStride));
    const typename V::U both = mixed<V>(V::word_add(V::word((counter & ~1u) * kNoiseStride), pairs));
    const typename V::U is_odd = V::word_and(V::word_add(V::lane_numbers(), V::word(counter)), V::word(1));
    return V::word_and(V::shift_each_right(both, V::word_mul(is_odd, V::word(16))), V::word(0xffff));
  }
};

// The same bits, for half the mixing.
template <class V>
struct Noise<EvenAndOdd<V>> {
  static OPBUILD_INLINE typename EvenAndOdd<V>::U at(uint32_t counter) {
    const typename V::U both = mixed<V>(counter * kNoiseStride + V::lane_numbers() * (2 * kNoiseStride));
    return {both & 0xffff, both >> 16};
  }
};

// 16 more bits from the same, which are not correlated with them.
template <class V>
OPBUILD_INLINE typename V::U other_noise(typename V::U noise) {
  return V::word_and(V::word_mul(noise, V::word(0x9e37)), V::word(0xffff));
}

}  // namespace opbuild
