// The loop over the blocks of one tensor that has 8-bit moments, for any vector type and format.
#pragma once

#include "../adam/codes.h"
#include "loop.h"

namespace opbuild {

// A block between its two halves: its moments are known, and nothing of it has been written. The elements lie
// in the vector type's own order.
struct alignas(64) Pending {
  float m[kCodeBlock], v[kCodeBlock], direction[kCodeBlock];
  Scales inverse;  // of its new scales
};

__attribute__((noinline, cold)) inline Scales scales_without_overflows(Pending& block) {
  uint32_t largest_m = 0, largest_v = 0;
  for (int k = 0; k < kCodeBlock; ++k) {
    forget_if_overflowed(block.m[k], block.v[k]);
    largest_m = Scalar::word_max(largest_m, Scalar::bits(Scalar::abs(block.m[k])));
    largest_v = Scalar::word_max(largest_v, Scalar::bits(block.v[k]));
  }
  return scales_for(largest_m, largest_v);
}

// Steps the whole blocks from `first` to `last`. No code can be written before its block's largest moments
// are known. Finding them, and dividing by them, takes longer than a core can look past. So a block is
// written while the next but one is worked out.
template <class V, uint32_t kFormat>
__attribute__((noinline)) void whole_blocks(const Arrays a, uint32_t format, const Rates r, const Schedule s,
                                            int64_t first, int64_t last) {
  using F = typename V::F;
  using U = typename V::U;
  if (kFormat != kAnyCodedFormat) format = kFormat;
  const int lanes = V::lanes();
  alignas(64) float dither_for_m[kCodeBlock], dither_for_v[kCodeBlock];
  for (int k = 0; k < kCodeBlock; k += lanes) {
    U for_m, for_v;
    dither_at<V>(s.step, k, for_m, for_v);
    V::store(dither_for_m + k, V::from_bits(for_m)), V::store(dither_for_v + k, V::from_bits(for_v));
  }

  constexpr int kLag = 2;
  Pending ring[kLag];
  for (int64_t block = first; block < last + kLag * kCodeBlock; block += kCodeBlock) {
    Pending& pending = ring[uint64_t(block) / kCodeBlock % kLag];
    const int64_t older = block - kLag * kCodeBlock;
    const bool writes = __builtin_expect(older >= first, true), reads = __builtin_expect(block < last, true);
    const Scales scales = reads ? *scales_at(a, block) : Scales{};
    F largest_m = V::splat(0);
    U largest_v = V::word(0);  // by its bits, where a NaN is above all numbers
#pragma GCC unroll 2
    for (int k = 0; k < kCodeBlock; k += lanes) {
      if (writes) {
        const U noise = weight_noise_at<V>(format, s, older + k, V::load(pending.v + k));
        update_weights<V>(a, format, r, s, older + k, V::load(pending.direction + k), noise);
        store_codes<V>(a, older + k, V::load(pending.m + k), V::load(pending.v + k), pending.inverse,
                       V::bits(V::load(dither_for_m + k)), V::bits(V::load(dither_for_v + k)));
      }
      if (reads) {
        F m, v;
        update_coded_moments<V>(a, format, r, scales, block + k, m, v);
        V::store(pending.m + k, m), V::store(pending.v + k, v);
        V::store(pending.direction + k, direction_of<V>(m, v, s));
        largest_m = V::larger_size(largest_m, m);
        largest_v = V::word_max(largest_v, V::bits(v));
        prefetch_all(a, format, block + k, lanes, kPrefetchBytes);
      }
    }
    if (!reads) continue;
    const auto [top_m, top_v] = V::largest_of_each(V::bits(largest_m), largest_v);
    const bool has_overflow = __builtin_expect(top_v >= kBitsOfOverflow, false);
    const Scales next = has_overflow ? scales_without_overflows(pending) : scales_for(top_m, top_v);
    *scales_at(a, block) = next;
    pending.inverse = inverse_of(next);
  }
}

using WholeBlocks = void(Arrays, uint32_t, Rates, Schedule, int64_t, int64_t);

// Steps the `count` elements from `first` that end a tensor. They are copied into a whole block of zeros,
// which change no scale.
inline void partial_block(WholeBlocks* step, const Arrays& a, uint32_t format, const Rates& r, Schedule s,
                          int64_t first, int64_t count) {
  float padded[4][kCodeBlock] = {};
  const struct {
    void* array;
    Dtype dtype;
  } parts[] = {
      {a.grad, grad_dtype(format)}, {a.param, param_dtype(format)}, {a.exp_avg, kCodes}, {a.copy, kBFloat16}};
  const int present = copy_dtype(format) == kAbsent ? 3 : 4;
  for (int n = 0; n < present; ++n) {
    OPBUILD_MEMCPY(padded[n], element(parts[n].array, parts[n].dtype, first),
                   count * width_of(parts[n].dtype));
  }
  s.noise_key += uint32_t(first);
  step({padded[1], padded[0], padded[2], scales_at(a, first), padded[3]}, format, r, s, 0, kCodeBlock);
  for (int n = 1; n < present; ++n) {  // all but the gradient
    OPBUILD_MEMCPY(element(parts[n].array, parts[n].dtype, first), padded[n],
                   count * width_of(parts[n].dtype));
  }
}

}  // namespace opbuild
