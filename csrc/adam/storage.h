// Loads and stores of fp32, bf16 and fp16 as fp32 lanes, with both kinds of rounding.
#pragma once

#include "../abi.h"

namespace opbuild {

OPBUILD_INLINE void* element(void* array, Dtype dtype, int64_t index) {
  return static_cast<char*>(array) + index * width_of(dtype);
}

template <class V>
OPBUILD_INLINE typename V::F load(void* array, Dtype dtype, int64_t index) {
  if (dtype == kFloat32) return V::load(element(array, kFloat32, index));
  if (dtype == kBFloat16) return V::from_bits(V::load_upper(element(array, kBFloat16, index)));
  return V::load_half(element(array, kFloat16, index));
}

// bf16 rounds by adding to the 16 bits that are cut off: just under or exactly a half for nearest-even, or
// uniform `noise` below 2^16, which carries with a probability equal to the fraction lost.
template <class V>
OPBUILD_INLINE void store(void* array, Dtype dtype, int64_t index, typename V::F x, bool stochastic,
                          typename V::U noise) {
  if (dtype == kFloat32) return V::store(element(array, kFloat32, index), x);
  if (dtype == kFloat16) return V::store_half(element(array, kFloat16, index), x);
  const typename V::U bits = V::bits(x);
  if (!stochastic) noise = V::word_add(V::word(0x7fff), V::word_and(V::shift_right(bits, 16), V::word(1)));
  V::store_upper(element(array, kBFloat16, index), V::unless_nan(x, V::word_add(bits, noise), V::word(~0u)));
}

template <class V>
OPBUILD_INLINE void store(void* array, Dtype dtype, int64_t index, typename V::F x) {
  store<V>(array, dtype, index, x, false, V::word(0));
}

// What `x` becomes in a 16-bit dtype.
template <class V>
OPBUILD_INLINE typename V::F narrowed(typename V::F x, Dtype dtype) {
  alignas(16) uint16_t lanes[V::kMaxLanes];
  dtype = dtype == kBFloat16 ? kBFloat16 : kFloat16;
  store<V>(lanes, dtype, 0, x);
  return load<V>(lanes, dtype, 0);
}

// 32 random bits a lane, from a counter: nothing is carried from one element, thread or step to the next.
template <class V>
OPBUILD_INLINE typename V::U noise_at(uint32_t counter) {
  typename V::U x = V::word_add(V::word(counter), V::lane_numbers());
  x = V::word_mul(V::word_xor(x, V::shift_right(x, 16)), V::word(0x7feb352du));
  x = V::word_mul(V::word_xor(x, V::shift_right(x, 15)), V::word(0x846ca68bu));
  return V::word_xor(x, V::shift_right(x, 16));
}

}  // namespace opbuild
