// Loads and stores of fp32, bf16 and fp16 as fp32 lanes, with both kinds of rounding.
#pragma once

#include "basics.h"

namespace opbuild {

enum Dtype : uint32_t { kFloat32, kBFloat16, kFloat16, kAbsent };

OPBUILD_INLINE constexpr int width_of(Dtype dtype) { return dtype == kFloat32 ? 4 : 2; }

// How a store rounds to bf16.
struct Rounding {
  bool stochastic;
  bool inputs_are_bf16;  // all that the value was computed from
};

// These CPUs hand a NaN's payload on unchanged, and leave the low half of a new NaN empty.
#if !defined(__CUDA_ARCH__) && (defined(__x86_64__) || defined(__aarch64__))
constexpr bool kPlainNans = true;
#else
constexpr bool kPlainNans = false;
#endif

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
OPBUILD_INLINE void store(void* array, Dtype dtype, int64_t index, typename V::F x, Rounding rounding,
                          typename V::U noise) {
  if (dtype == kFloat32) return V::store(element(array, kFloat32, index), x);
  if (dtype == kFloat16) return V::store_half(element(array, kFloat16, index), x);
  const typename V::U bits = V::bits(x);
  typename V::U sum = rounding.stochastic ? V::word_add(bits, noise) : V::round_upper(bits);
  // A carry out of a NaN's payload could turn it into a number, unless the payload's low half is empty.
  if (!(kPlainNans && rounding.inputs_are_bf16)) sum = V::unless_nan(x, sum, V::word(~0u));
  V::store_upper(element(array, kBFloat16, index), sum);
}

template <class V>
OPBUILD_INLINE void store(void* array, Dtype dtype, int64_t index, typename V::F x) {
  store<V>(array, dtype, index, x, Rounding{}, V::word(0));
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
  // With a single round of mixing, elements at certain distances from each other would be rounded alike.
  constexpr uint32_t kStride = 0x9e3779b1u;
  typename V::U x = V::word_add(V::word(counter * kStride), V::word_mul(V::lane_numbers(), V::word(kStride)));
  x = V::word_mul(V::word_xor(x, V::shift_right(x, 16)), V::word(0x7feb352du));
  return V::word_mul(V::word_xor(x, V::shift_right(x, 15)), V::word(0x846ca68bu));
}

}  // namespace opbuild
