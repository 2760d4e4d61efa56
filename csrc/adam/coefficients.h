// Turns hyper-parameters and a step count into the fp32 constants of the update, on the host.
#pragma once

#include "../abi.h"

namespace opbuild {

inline float smaller(double a, double b) { return float(a < b ? a : b); }

inline Rates rates_of(const Group& g, float grad_scale) {
  Rates r;
  // A NaN gets no payload: see `rounded_to_bf16`.
  r.grad_scale = grad_scale != grad_scale ? __builtin_nanf("") : g.maximize ? -grad_scale : grad_scale;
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
inline double bias_of(double beta, int64_t step) {
  double power = 1;
  for (; step > 0; step >>= 1, beta *= beta) {
    if (beta < 0x1p-64) return 1;  // nothing is left to subtract, and going on would reach subnormals
    if (step & 1) power *= beta;
  }
  const volatile double rounded = power;  // keeps the last product out of a multiply-add
  return 1 - rounded;
}

inline uint64_t stir(uint64_t x) {
  x = (x ^ x >> 32) * 0xd6e8feb86659fd93u;
  x = (x ^ x >> 32) * 0xd6e8feb86659fd93u;
  return x ^ x >> 32;
}

// Remembers the last answer, since neighbouring rows nearly always share a group and a step.
class Scheduler {
 public:
  explicit Scheduler(const Call& call) : call_(call) {}

  Schedule of(int64_t index) {
    const Row& row = call_.rows[index];
    const Group& g = call_.groups[row.group];
    if (row.group != group_ || row.step != step_) {
      group_ = row.group;
      step_ = row.step;
      last_.step = uint32_t(step_);
      const double root = g.bias_correction ? __builtin_sqrt(bias_of(g.beta2, step_)) : 1;
      last_.step_size = float(g.bias_correction ? g.lr * root / bias_of(g.beta1, step_) : g.lr);
      last_.eps = float(g.eps * root);
      if (last_.eps == 0 && g.eps > 0) last_.eps = 0x1p-149f;  // or a gradient of zero would give 0 / 0
      // The row's place has no part in this, so copies of a weight agree wherever they stand.
      last_.noise_key = 2 * uint32_t(stir(stir(~g.seed) + step_));
    }
    return last_;
  }

 private:
  const Call& call_;
  int32_t group_ = -1;
  int64_t step_ = 0;
  Schedule last_{};
};

}  // namespace opbuild
