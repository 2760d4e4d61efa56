// Version 1 of the 8-bit moments, for every CPU target and for CUDA. docs/8-bit.md describes the format.
//
// An element has one 16-bit word: a signed code for exp_avg above an unsigned one for exp_avg_sq. A moment is
// its block's scale times about the fourth power of its code, or for exp_avg_sq the eighth. Shifting a
// float's bits multiplies its exponent, which gives such powers and their roots with no divider. Between
// neighbouring codes these curves are straight, so rounding a root at random leaves the moment unbiased.
#pragma once

#include "../simd/scalar.h"
#include "update.h"

namespace opbuild {

constexpr float kPowerOfTopCode = 0x1.fp-8f;  // the same for both moments
// Below code 16, exp_avg_sq would be so coarse that rounding it down could make a step explode.
constexpr float kPowerOfLowestSquareCode = 0x1p-39f;
// A block's largest moments count as at least these, so that no code stands for a subnormal.
constexpr float kLeastTopOfExpAvg = 0x1p-72f, kLeastTopOfExpAvgSq = 0x1p-92f;
constexpr uint32_t kBitsOfOverflow = (127u + 118) << 23;  // of an exp_avg_sq that no scale can hold

// One number for each moment of a block.
struct Scales {
  float exp_avg, exp_avg_sq;
};

OPBUILD_INLINE Scales* scales_at(const Arrays& a, int64_t element) {
  return static_cast<Scales*>(a.exp_avg_sq) + uint64_t(element) / kCodeBlock;
}

// Decodes the lanes at `i`, and gives their new moments, unrounded.
template <class V>
OPBUILD_INLINE void update_coded_moments(const Arrays& a, uint32_t format, const Rates& r, Scales scales,
                                         int64_t i, typename V::F& m, typename V::F& v) {
  const typename V::U codes = V::load_upper(element(a.exp_avg, kCodes, i));
  // Each code is converted at the place in its word from which the shift leaves the right exponent.
  const typename V::F first = V::from_signed(V::word_and(codes, V::word(0xff000000u)));
  const typename V::F second = V::from_signed(V::word_and(V::shift_right(codes, 8), V::word(0xff00u)));
  const typename V::U sign = V::word_and(codes, V::word(0x80000000u));
  m = times<V>(V::from_bits(V::word_xor(V::shift_left(V::bits(first), 2), sign)), scales.exp_avg);
  v = times<V>(V::from_bits(V::shift_left(V::bits(second), 3)), scales.exp_avg_sq);
  take_in<V>(gradient_at<V>(a, format, r, i), r, m, v);
}

// The noise for rounding the weights, given the new exp_avg_sq.
template <class V>
OPBUILD_INLINE typename V::U weight_noise_at(uint32_t format, const Schedule& s, int64_t i, typename V::F v) {
  if (!(format & kStochastic)) return V::word(0);
  return salted<V>(noise_at<V>(s.noise_key, uint32_t(i)), v, format);
}

// An element that is NaN or has overflowed starts again from zero, and so leaves its block's scales alone.
// exp_avg cannot be so without exp_avg_sq.
OPBUILD_INLINE void forget_if_overflowed(float& m, float& v) {
  if (Scalar::bits(v) >= kBitsOfOverflow) m = v = 0;
}

// The scales that put a block's largest magnitudes on the top codes.
OPBUILD_INLINE Scales scales_for(uint32_t bits_of_largest_m, uint32_t bits_of_largest_v) {
  const auto scale = [](uint32_t largest, float least) {
    const float top = Scalar::from_bits(Scalar::word_max(largest, Scalar::bits(least)));
    return Scalar::mul(top, 1 / kPowerOfTopCode);
  };
  return {scale(bits_of_largest_m, kLeastTopOfExpAvg), scale(bits_of_largest_v, kLeastTopOfExpAvgSq)};
}

OPBUILD_INLINE Scales inverse_of(Scales scales) {
  return {Scalar::div(1, scales.exp_avg), Scalar::div(1, scales.exp_avg_sq)};
}

// The fractions of a code that are added to the roots before they are rounded down. Each advances by an
// irrational amount a step, which spreads it more evenly than chance would: a moment that drifts slowly then
// changes its code on time. They stay clear of 0 and 1, so a moment that lies on a code keeps it.
template <class V>
OPBUILD_INLINE void dither_at(uint32_t step, uint32_t place_in_block, typename V::U& for_m,
                              typename V::U& for_v) {
  const typename V::U places = V::word_add(V::lane_numbers(), V::word(place_in_block));
  const typename V::U start = V::word_mul(places, V::word(0xc13fa9a9u));
  for_m = V::shift_right(V::word_add(start, V::word(step * 0x6a09e667u)), 17);
  for_v = V::shift_right(V::word_add(start, V::word(step * 0x9e3779b9u)), 18);
  for_m = V::word_add(V::shift_left(for_m, 9), V::word(256));
  for_v = V::word_add(V::shift_left(for_v, 2), V::word(2));
}

template <class V>
OPBUILD_INLINE void store_codes(const Arrays& a, int64_t i, typename V::F m, typename V::F v, Scales inverse,
                                typename V::U dither_for_m, typename V::U dither_for_v) {
  using U = typename V::U;
  const U first = V::bits(times<V>(m, inverse.exp_avg));
  const U second = V::bits(V::larger(times<V>(v, inverse.exp_avg_sq), V::splat(kPowerOfLowestSquareCode)));
  // The roots, as floats that are 2^24 and 2^16 times their codes. The first keeps its sign.
  const U quarter = V::word_and(V::shift_right_signed(first, 2), V::word(0x9fffffffu));
  const U first_root = V::word_xor(quarter, V::word(128u << 23));
  const U second_root = V::word_add(V::shift_right(second, 3), V::word(136u << 23));
  const U high = V::word_add(V::to_signed(V::from_bits(first_root)), dither_for_m);
  const U low = V::word_add(V::to_signed(V::from_bits(second_root)), dither_for_v);
  V::store_upper(element(a.exp_avg, kCodes, i), V::word_xor(V::word_and(high, V::word(0xff000000u)), low));
}

}  // namespace opbuild
