// Loads and stores of fp32, bf16 and fp16 as fp32 lanes, with both kinds of rounding.
#pragma once

#include "basics.h"

namespace opbuild {

// A copy may be absent and moments never are, so for them that number means the words of adam/codes.h.
enum Dtype : uint32_t { kFloat32, kBFloat16, kFloat16, kAbsent, kCodes = kAbsent };

OPBUILD_INLINE constexpr int width_of(Dtype dtype) { return dtype == kFloat32 ? 4 : 2; }

// How a store rounds to 16 bits.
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

// The vector types of simd/pair.h. EvenAndOdd serves where all arrays are bf16, or codes.
template <class V>
struct Pair;
template <class V>
struct EvenAndOdd;
template <class V>
constexpr bool kIsPair = false;
template <class V>
constexpr bool kIsPair<Pair<V>> = true;
template <class V>
constexpr bool kIsEvenAndOdd = false;
template <class V>
constexpr bool kIsEvenAndOdd<EvenAndOdd<V>> = true;

OPBUILD_INLINE void* element(void* array, Dtype dtype, int64_t index) {
  return static_cast<char*>(array) + index * width_of(dtype);
}

template <class V>
OPBUILD_INLINE typename V::F load(void* array, Dtype dtype, int64_t index) {
  if (dtype == kFloat32) return V::load(element(array, kFloat32, index));
  if (dtype == kBFloat16) return V::from_bits(V::load_upper(element(array, kBFloat16, index)));
  return V::load_half(element(array, kFloat16, index));
}

// Words whose upper halves are `x` in bf16. It rounds by adding to the 16 bits that are cut off: just under
// or exactly a half for nearest-even, or uniform `noise` below 2^16, which carries with a probability equal
// to the fraction lost.
template <class V>
OPBUILD_INLINE typename V::U rounded_to_bf16(typename V::F x, Rounding rounding, typename V::U noise) {
  const typename V::U sum = rounding.stochastic ? V::word_add(V::bits(x), noise) : V::round_upper(V::bits(x));
  // A carry out of a NaN's payload could turn it into a number, unless the payload's low half is empty.
  return kPlainNans && rounding.inputs_are_bf16 ? sum : V::unless_nan(x, sum, V::word(~0u));
}

// Moves `x` away from zero by a random fraction of the gap between its two neighbours in fp16. Rounding
// toward zero then gives the farther one with a probability equal to the fraction lost. Adding to the bits,
// as for bf16, would not do: below 2^-14 the gap stops shrinking with the exponent.
template <class V>
OPBUILD_INLINE typename V::F with_fp16_noise(typename V::F x, typename V::U noise) {
  constexpr uint32_t kExponent = 0x7f800000u, kLeastNormal = (127u - 14) << 23;
  const typename V::U power = V::word_max(V::word_and(V::bits(x), V::word(kExponent)), V::word(kLeastNormal));
  // fp16 has 13 places fewer than fp32, so the noise's top 13 bits count in the last place of an fp32.
  const typename V::F unit = V::from_bits(V::word_add(power, V::word(-((23u + 3) << 23))));
  return V::moved_outward(x, V::word_and(noise, V::word(0xfff8)), unit);
}

template <class V>
OPBUILD_INLINE void store(void* array, Dtype dtype, int64_t index, typename V::F x, Rounding rounding,
                          typename V::U noise) {
  if (dtype == kFloat32) return V::store(element(array, kFloat32, index), x);
  if (dtype == kFloat16) {
    if (!rounding.stochastic) return V::store_half(element(array, kFloat16, index), x);
    return V::store_half_toward_zero(element(array, kFloat16, index), with_fp16_noise<V>(x, noise));
  }
  if constexpr (kPlainNans && kIsEvenAndOdd<V>) {
    if (!rounding.stochastic && rounding.inputs_are_bf16)
      return V::store_nearest(element(array, kBFloat16, index), V::bits(x));
  }
  V::store_upper(element(array, kBFloat16, index), rounded_to_bf16<V>(x, rounding, noise));
}

template <class V>
OPBUILD_INLINE void store(void* array, Dtype dtype, int64_t index, typename V::F x) {
  store<V>(array, dtype, index, x, Rounding{}, V::word(0));
}

// What `x` becomes in a 16-bit dtype.
template <class V>
OPBUILD_INLINE typename V::F narrowed(typename V::F x, Dtype dtype) {
  if (dtype == kBFloat16)
    return V::from_bits(V::word_and(rounded_to_bf16<V>(x, Rounding{}, V::word(0)), V::word(0xffff0000u)));
  alignas(16) uint16_t lanes[V::kMaxLanes];
  V::store_half(lanes, x);
  return V::load_half(lanes);
}

}  // namespace opbuild
