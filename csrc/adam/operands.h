// What the update of one parameter works on: its arrays, their format, and its fp32 constants.
#pragma once

#include "../common/storage.h"

namespace opbuild {

// The arrays of one parameter. All are dense and in the same element order. With 8-bit moments,
// `exp_avg` has the codes of both, and `exp_avg_sq` two scales for each block of kCodeBlock elements.
struct Arrays {
  void *param, *grad, *exp_avg, *exp_avg_sq, *copy;
};

constexpr int kCodeBlock = 64;

// A format packs four dtypes, two bits each, and these options into one word that a switch can dispatch on.
enum : uint32_t {
  kStochastic = 1u << 8,  // round 16-bit weights and bf16 moments at random
  kMaster = 1u << 9,      // `param` is the fp32 master of the 16-bit parameter in `copy`
};

OPBUILD_INLINE constexpr uint32_t make_format(Dtype param, Dtype grad, Dtype moments, Dtype copy = kAbsent) {
  return param | grad << 2 | moments << 4 | copy << 6;
}
OPBUILD_INLINE constexpr Dtype param_dtype(uint32_t format) { return Dtype(format & 3); }
OPBUILD_INLINE constexpr Dtype grad_dtype(uint32_t format) { return Dtype(format >> 2 & 3); }
OPBUILD_INLINE constexpr Dtype moment_dtype(uint32_t format) { return Dtype(format >> 4 & 3); }
OPBUILD_INLINE constexpr Dtype copy_dtype(uint32_t format) { return Dtype(format >> 6 & 3); }

// The common formats get code of their own. The rest share the code for kAnyFormat, which tests the format
// as it goes, to keep the build short.
constexpr uint32_t kAllFloat32 = make_format(kFloat32, kFloat32, kFloat32);
constexpr uint32_t kAllBFloat16 = make_format(kBFloat16, kBFloat16, kBFloat16);
constexpr uint32_t kAllFloat16 = make_format(kFloat16, kFloat16, kFloat16);
constexpr uint32_t kBFloat16WideMoments = make_format(kBFloat16, kBFloat16, kFloat32);
constexpr uint32_t kFloat16WideMoments = make_format(kFloat16, kFloat16, kFloat32);
constexpr uint32_t kBFloat16Master = make_format(kFloat32, kBFloat16, kFloat32, kBFloat16) | kMaster;
constexpr uint32_t kFloat16Master = make_format(kFloat32, kFloat16, kFloat32, kFloat16) | kMaster;
constexpr uint32_t kAnyFormat = ~0u, kAnyCodedFormat = ~1u;

OPBUILD_INLINE constexpr bool is_for_any(uint32_t format) { return format >= kAnyCodedFormat; }
// The same format with 8-bit moments. Only a library built with OPBUILD_8BIT steps those.
OPBUILD_INLINE constexpr uint32_t coded(uint32_t format) { return format | kCodes << 4; }
OPBUILD_INLINE constexpr bool is_coded(uint32_t format) {
  return format != kAnyFormat && format == coded(format);
}

OPBUILD_INLINE constexpr Rounding rounding_of(uint32_t format) {
  const uint32_t dtypes = format & ~kStochastic;
  return {(format & kStochastic) != 0, dtypes == kAllBFloat16 || dtypes == coded(kAllBFloat16)};
}

// fp16 moments are always rounded to nearest. They have enough places for exp_avg_sq to decay.
OPBUILD_INLINE constexpr Rounding moment_rounding_of(uint32_t format) {
  return moment_dtype(format) == kBFloat16 ? rounding_of(format) : Rounding{};
}

// The format, less kStochastic where that would round nothing.
OPBUILD_INLINE constexpr uint32_t without_idle_noise(uint32_t format) {
  return param_dtype(format) == kFloat32 && moment_dtype(format) != kBFloat16 ? format & ~kStochastic
                                                                              : format;
}

enum Decay : uint8_t { kNoDecay, kL2, kDecoupled };

// What a whole parameter group shares.
struct Rates {
  float grad_scale, beta1, beta2, one_minus_beta1, one_minus_beta2;
  float decay;  // Adam's weight_decay, or AdamW's lr * weight_decay
  Decay mode;
  bool changes_grad;                            // by a scale other than 1, or by Adam's decay
  float smallest_exp_avg, smallest_exp_avg_sq;  // moments below these become zero
};

// What depends on a parameter's own step count. Both bias corrections are folded in, to save a product.
struct Schedule {
  float step_size;     // lr * sqrt(1 - beta2^step) / (1 - beta1^step)
  float eps;           // eps * sqrt(1 - beta2^step)
  uint32_t noise_key;  // even
  uint32_t step;
};

// The constants of one parameter's step, where a GPU works them out from a count in its own memory.
struct Prepared {
  Schedule schedule;
  float grad_scale, decay;  // in place of those in Rates
  uint32_t is_skipped;
};

}  // namespace opbuild
