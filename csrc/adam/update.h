// The Adam and AdamW update, written once for every CPU target and for CUDA.
//
// It uses only +, -, *, / and sqrt, each rounded on its own. IEEE 754 fixes those results, so every target
// gives the same bits. A fused multiply-add would not: baseline x86-64 has none.
#pragma once

#include "../common/noise.h"
#include "operands.h"

namespace opbuild {

template <class V>
OPBUILD_INLINE typename V::F times(typename V::F x, float factor) {
  return V::mul(x, V::splat(factor));
}

template <class V>
OPBUILD_INLINE typename V::F weight_at(const Arrays& a, uint32_t format, int64_t i) {
  const typename V::F p = load<V>(a.param, param_dtype(format), i);
  if (!(format & kMaster)) return p;
  // A weight that was loaded or clamped since the last step wins over its stale master.
  const typename V::F shown = load<V>(a.copy, copy_dtype(format), i);
  return V::if_equal(shown, narrowed<V>(p, copy_dtype(format)), p, shown);
}

template <class V>
OPBUILD_INLINE typename V::F gradient_at(const Arrays& a, uint32_t format, const Rates& r, int64_t i) {
  typename V::F g = load<V>(a.grad, grad_dtype(format), i);
  if (__builtin_expect(r.changes_grad, false)) {
    g = times<V>(g, r.grad_scale);
    if (r.mode == kL2) g = V::add(g, times<V>(weight_at<V>(a, format, i), r.decay));
  }
  return g;
}

// Takes a gradient into both moments.
template <class V>
OPBUILD_INLINE void take_in(typename V::F g, const Rates& r, typename V::F& m, typename V::F& v) {
  m = V::add(times<V>(m, r.beta1), times<V>(g, r.one_minus_beta1));
  v = V::add(times<V>(v, r.beta2), V::mul(times<V>(g, r.one_minus_beta2), g));
}

// Adds the low bits of the new exp_avg_sq to the weights' noise, which stays uniform. The noise alone
// follows from the step count, so each new optimizer would round a weight just as the last one did. Replicas
// have equal gradients, and so still get equal noise.
template <class V>
OPBUILD_INLINE typename V::U salted(typename V::U noise, typename V::F v, uint32_t format) {
  const typename V::U both =
      V::word_add(V::bits(v), noise);  // rounding exp_avg_sq to bf16 has this sum already
  return param_dtype(format) == kFloat16 ? both : V::word_and(both, V::word(0xffff));  // fp16 masks it later
}

// The update of the lanes at `i` has three stages, which a CPU overlaps across neighbouring vectors.
// The first gives the new moments, unrounded, and the noise for rounding the weights.
template <class V>
OPBUILD_INLINE void update_moments(const Arrays& a, uint32_t format, const Rates& r, const Schedule& s,
                                   int64_t i, typename V::F& m, typename V::F& v, typename V::U& noise) {
  const Dtype moments = moment_dtype(format);
  const typename V::F g = gradient_at<V>(a, format, r, i);
  m = load<V>(a.exp_avg, moments, i), v = load<V>(a.exp_avg_sq, moments, i);
  take_in<V>(g, r, m, v);
  if (moments != kFloat16) {  // those round to zero long before fp32's subnormals
    m = V::zero_if_less(m, V::abs(m), V::splat(r.smallest_exp_avg));
    v = V::zero_if_less(v, v, V::splat(r.smallest_exp_avg_sq));
  }
  typename V::U for_moments = noise = V::word(0);
  if (format & kStochastic) {
    for_moments = noise_at<V>(s.noise_key, uint32_t(i));
    noise = salted<V>(for_moments, v, format);
  }
  store<V>(a.exp_avg, moments, i, m, moment_rounding_of(format), for_moments);
  store<V>(a.exp_avg_sq, moments, i, v, moment_rounding_of(format), for_moments);
}

// The second stage: which way the weights move, before the step size is applied.
template <class V>
OPBUILD_INLINE typename V::F direction_of(typename V::F m, typename V::F v, const Schedule& s) {
  return V::div(m, V::add(V::sqrt(v), V::splat(s.eps)));
}

// Moves a weight by `change` and by AdamW's decay. An infinite weight, such as a masked logit, must stay as
// it is, but the plain formula gives NaN. A CPU looks for that afterwards, which costs it less than
// preventing it.
template <class V>
OPBUILD_INLINE typename V::F decayed(typename V::F p, typename V::F change, float decay) {
  if constexpr (kIsPair<V> || kIsEvenAndOdd<V>) {
    const typename V::F plain = V::sub(p, V::add(change, times<V>(p, decay)));
    if (__builtin_expect(!V::Half::may_have_nan(plain.first, plain.second), true)) return plain;
  }
  return V::sub(p, V::add(change, times<V>(V::finite(p), decay)));
}

// The third stage: moves the weights, and writes their 16-bit copy if there is one.
template <class V>
OPBUILD_INLINE void update_weights(const Arrays& a, uint32_t format, const Rates& r, const Schedule& s,
                                   int64_t i, typename V::F direction, typename V::U noise) {
  typename V::F p = weight_at<V>(a, format, i);
  const typename V::F change = times<V>(direction, s.step_size);
  p = __builtin_expect(r.mode == kDecoupled, true) ? decayed<V>(p, change, r.decay) : V::sub(p, change);
  store<V>(a.param, param_dtype(format), i, p, rounding_of(format), noise);
  if (copy_dtype(format) != kAbsent) store<V>(a.copy, copy_dtype(format), i, p);
}

template <class V>
OPBUILD_INLINE void update(const Arrays& a, uint32_t format, const Rates& r, const Schedule& s, int64_t i) {
  typename V::F m, v;
  typename V::U noise;
  update_moments<V>(a, format, r, s, i, m, v, noise);
  update_weights<V>(a, format, r, s, i, direction_of<V>(m, v, s), noise);
}

// The inverse of `update`, up to rounding, given the same gradient and step.
template <class V>
OPBUILD_INLINE void undo(const Arrays& a, uint32_t format, const Rates& r, const Schedule& s, int64_t i) {
  using F = typename V::F;
  const Dtype moments = moment_dtype(format);
  F g = times<V>(load<V>(a.grad, grad_dtype(format), i), r.grad_scale);
  F m = load<V>(a.exp_avg, moments, i);
  const F newer_v = load<V>(a.exp_avg_sq, moments, i);
  F v = newer_v;
  F p = V::add(load<V>(a.param, param_dtype(format), i), times<V>(direction_of<V>(m, v, s), s.step_size));
  if (r.mode == kDecoupled) p = V::add(p, times<V>(p, r.decay / (1 - r.decay)));
  if (r.mode == kL2) g = V::add(g, times<V>(p, r.decay));
  m = times<V>(V::sub(m, times<V>(g, r.one_minus_beta1)), 1 / r.beta1);
  v = times<V>(V::sub(v, V::mul(times<V>(g, r.one_minus_beta2), g)), 1 / r.beta2);
  // Rounding can leave a negative rest, whose square root would be NaN at the next step.
  v = V::zero_if_less(v, v, V::splat(r.smallest_exp_avg_sq));
  typename V::U for_weights = V::word(0), for_moments = V::word(0);
  // The step's own noise, mirrored, takes a value back to where it came from. 16-bit moments have lost the
  // weights' salt, so there a weight may land on a neighbour.
  if (format & kStochastic) {
    for_moments = noise_at<V>(s.noise_key, uint32_t(i));
    for_weights = V::word_xor(salted<V>(for_moments, newer_v, format), V::word(0xffff));
    for_moments = V::word_xor(for_moments, V::word(0xffff));
  }
  store<V>(a.param, param_dtype(format), i, p, rounding_of(format), for_weights);
  store<V>(a.exp_avg, moments, i, m, moment_rounding_of(format), for_moments);
  store<V>(a.exp_avg_sq, moments, i, v, moment_rounding_of(format), for_moments);
}

}  // namespace opbuild
