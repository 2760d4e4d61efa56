// Turns hyper-parameters and a step count into the fp32 constants of the update. The host and a GPU both run
// this code, and get the same bits.
#pragma once

#include "operands.h"

namespace opbuild {

// The hyper-parameters of one parameter group.
struct Group {
  double lr, beta1, beta2, eps, weight_decay;
  uint64_t seed;
  int32_t decoupled, bias_correction, maximize;
  int32_t lr_is_double;  // the type of the value at `lr_at`, which is otherwise float
  const void* lr_at;     // if set, a GPU reads the rate from here, in place of `lr`
};

#ifdef __CUDA_ARCH__
OPBUILD_INLINE double square_root(double x) { return __dsqrt_rn(x); }
OPBUILD_INLINE double one_minus(double x) { return __dsub_rn(1, x); }
#else
OPBUILD_INLINE double square_root(double x) { return __builtin_sqrt(x); }
OPBUILD_INLINE double one_minus(double x) {
  const volatile double rounded = x;  // keeps a product out of a multiply-add
  return 1 - rounded;
}
#endif

OPBUILD_INLINE float smaller(double a, double b) { return float(a < b ? a : b); }

OPBUILD_INLINE Rates rates_of(const Group& g, float grad_scale) {
  Rates r;
  r.grad_scale = g.maximize ? -grad_scale : grad_scale;
#ifndef __CUDA_ARCH__
  if (grad_scale != grad_scale) r.grad_scale = __builtin_nanf("");  // no payload: see `rounded_to_bf16`
#endif
  r.beta1 = float(g.beta1), r.one_minus_beta1 = float(1 - g.beta1);
  r.beta2 = float(g.beta2), r.one_minus_beta2 = float(1 - g.beta2);
  r.decay = float(g.decoupled ? g.lr * g.weight_decay : g.weight_decay);
  r.mode = g.weight_decay == 0 ? kNoDecay : g.decoupled ? kDecoupled : kL2;
  r.changes_grad = r.grad_scale != 1 || r.mode == kL2;
  // Moments become zero before they decay into subnormals, which cost some CPUs a hundred cycles an
  // operation. The hardware's flush-to-zero would not do: x86 and Arm draw its line differently. The first
  // moment stops early enough for its quotient and product to stay normal too. With a very small eps both
  // limits sink, so that only what eps drowns is dropped.
  r.smallest_exp_avg = smaller(0x1p-100, g.eps * 0x1p-40);
  r.smallest_exp_avg_sq = smaller(0x1p-126, g.eps * g.eps * 0x1p-40);
  return r;
}

// 1 - beta^step by squaring, because libm's pow may differ in the last bit between nodes.
OPBUILD_INLINE double bias_of(double beta, int64_t step) {
  double power = 1;
  for (; step > 0; step >>= 1, beta *= beta) {
    if (beta < 0x1p-64) return 1;  // nothing is left to subtract, and going on would reach subnormals
    if (step & 1) power *= beta;
  }
  return one_minus(power);
}

OPBUILD_INLINE uint64_t stir(uint64_t x) {
  x = (x ^ x >> 32) * 0xd6e8feb86659fd93u;
  x = (x ^ x >> 32) * 0xd6e8feb86659fd93u;
  return x ^ x >> 32;
}

OPBUILD_INLINE Schedule schedule_of(const Group& g, int64_t step) {
  Schedule s;
  s.step = uint32_t(step);
  const double root = g.bias_correction ? square_root(bias_of(g.beta2, step)) : 1;
  s.step_size = float(g.bias_correction ? g.lr * root / bias_of(g.beta1, step) : g.lr);
  s.eps = float(g.eps * root);
  if (s.eps == 0 && g.eps > 0) s.eps = 0x1p-149f;  // or a gradient of zero would give 0 / 0
  // The row's place has no part in this, so copies of a weight agree wherever they stand.
  s.noise_key = 2 * uint32_t(stir(stir(~g.seed) + step));
  return s;
}

// A step count as a float32 tensor holds it. From 2^24 on it is rounded up, as a count that stood still would
// give every step the same noise.
OPBUILD_INLINE float stored_count(int64_t count) {
  const float nearest = float(count);
  return int64_t(nearest) < count ? nearest + nearest * 0x1p-23f : nearest;
}

// The norm of a step's gradients, and what follows from it.
struct Norm {
  double squares;  // the sum of the squares of the scaled gradients
  float norm;
  float factor;  // of each gradient: the scale, lowered as far as the limit needs
};

// The formula is that of torch's clip_grad_norm_. A NaN goes through to the factor, as it does there.
OPBUILD_INLINE Norm norm_of(double squares, double limit, double scale) {
  const double norm = square_root(squares), room = limit / (norm + 1e-6);
  return {squares, float(norm), float((room > 1 ? 1 : room) * scale)};
}

}  // namespace opbuild
