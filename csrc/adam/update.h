// The Adam and AdamW update, written once for every CPU target and for CUDA.
//
// It uses only +, -, *, / and sqrt, each rounded on its own. IEEE 754 fixes those results, so every target
// gives the same bits. A fused multiply-add would not: baseline x86-64 has none.
#pragma once

#include "coefficients.h"
#include "storage.h"

namespace opbuild {

// Moments below these become zero before they decay into subnormals, which cost some CPUs a hundred cycles
// an operation. The hardware's flush-to-zero would not do: x86 and Arm draw its line differently. The first
// moment stops early enough for its quotient and product to stay normal too.
constexpr float kSmallestExpAvg = 0x1p-100f;
constexpr float kSmallestExpAvgSq = 0x1p-126f;

template <class V>
OPBUILD_INLINE typename V::F times(typename V::F x, float factor) {
  return V::mul(x, V::splat(factor));
}

template <class V>
OPBUILD_INLINE typename V::F movement(typename V::F m, typename V::F v, const Rates& r, const Schedule& s) {
  return times<V>(V::div(m, V::add(times<V>(V::sqrt(v), s.root_correction), V::splat(r.eps))), s.step_size);
}

// Updates the lanes at `i`.
template <class V>
OPBUILD_INLINE void update(const Arrays& a, uint32_t format, const Rates& r, const Schedule& s, int64_t i) {
  using F = typename V::F;
  using U = typename V::U;
  const Dtype moments = moment_dtype(format);
  F p = load<V>(a.param, param_dtype(format), i);
  F g = times<V>(load<V>(a.grad, grad_dtype(format), i), r.grad_scale);
  F m = load<V>(a.exp_avg, moments, i);
  F v = load<V>(a.exp_avg_sq, moments, i);

  if (format & kMaster) {
    // A weight that was loaded or clamped since the last step wins over its stale master.
    const F weight = load<V>(a.copy, copy_dtype(format), i);
    p = V::if_equal(weight, narrowed<V>(p, copy_dtype(format)), p, weight);
  }

  if (r.l2 != 0) g = V::add(g, times<V>(p, r.l2));
  m = V::add(times<V>(m, r.beta1), times<V>(g, r.rest1));
  v = V::add(times<V>(v, r.beta2), V::mul(times<V>(g, r.rest2), g));
  m = V::zero_if_less(m, V::abs(m), V::splat(kSmallestExpAvg));
  v = V::zero_if_less(v, v, V::splat(kSmallestExpAvgSq));
  F change = movement<V>(m, v, r, s);
  if (r.decay != 0) change = V::add(change, times<V>(p, r.decay));
  p = V::sub(p, change);

  const bool stochastic = format & kStochastic;
  U noise = V::word(0);
  if (stochastic) noise = noise_at<V>(s.noise_key + uint32_t(i));
  store<V>(a.param, param_dtype(format), i, p, stochastic, V::shift_right(noise, 16));
  store<V>(a.exp_avg, moments, i, m, stochastic, V::word_and(noise, V::word(0xffff)));
  store<V>(a.exp_avg_sq, moments, i, v, stochastic,
           V::shift_right(V::word_mul(noise, V::word(0x9e3779b1u)), 16));
  if (copy_dtype(format) != kAbsent) store<V>(a.copy, copy_dtype(format), i, p);
}

// The inverse of `update`, up to rounding, given the same gradient and step.
template <class V>
OPBUILD_INLINE void undo(const Arrays& a, uint32_t format, const Rates& r, const Schedule& s, int64_t i) {
  using F = typename V::F;
  const Dtype moments = moment_dtype(format);
  F g = times<V>(load<V>(a.grad, grad_dtype(format), i), r.grad_scale);
  F m = load<V>(a.exp_avg, moments, i);
  F v = load<V>(a.exp_avg_sq, moments, i);
  F p = V::add(load<V>(a.param, param_dtype(format), i), movement<V>(m, v, r, s));
  if (r.decay != 0) p = V::add(p, times<V>(p, r.decay / (1 - r.decay)));
  if (r.l2 != 0) g = V::add(g, times<V>(p, r.l2));
  m = times<V>(V::sub(m, times<V>(g, r.rest1)), 1 / r.beta1);
  v = times<V>(V::sub(v, V::mul(times<V>(g, r.rest2), g)), 1 / r.beta2);
  store<V>(a.param, param_dtype(format), i, p);
  store<V>(a.exp_avg, moments, i, m);
  // Rounding can leave a negative rest, whose square root would be NaN at the next step.
  store<V>(a.exp_avg_sq, moments, i, V::zero_if_less(v, v, V::splat(kSmallestExpAvgSq)));
}

// The common formats get code of their own. The rest share one copy that tests the format as it goes,
// which keeps the build short.
constexpr uint32_t kAnyFormat = ~0u;
constexpr uint32_t kAllFloat32 = make_format(kFloat32, kFloat32, kFloat32);

template <uint32_t kFormat>
struct Fixed {
  static constexpr uint32_t value = kFormat;
};

template <uint32_t... kCommon, class Visit>
inline void with_one_of(uint32_t format, Visit visit) {
  if (!((format == kCommon && (visit(Fixed<kCommon>{}), true)) || ...)) visit(Fixed<kAnyFormat>{});
}

}  // namespace opbuild
