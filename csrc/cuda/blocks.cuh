// The step of one tile that has 8-bit moments. Neighbouring threads of a warp share each block of codes.
#pragma once

#include "../adam/codes.h"
#include "tile.cuh"

namespace opbuild {

// kCount neighbouring elements from `i`, all in one block of codes.
template <int kCount>
struct CodedPack {
  const Slot& slot;
  const uint32_t format;
  const int64_t i;
  float m[kCount] = {}, v[kCount] = {};

  OPBUILD_DEVICE bool may_be_shifted() const { return kCount > 1 && slot.shifted; }

  // Moves the weights, and keeps the new moments.
  OPBUILD_DEVICE void step(const Rates& rates, Schedule s) {
    const Arrays& a = slot.arrays;
    const bool has_copy = copy_dtype(format) != kAbsent;
    Staged param(a.param, param_dtype(format), i, kCount);
    Staged grad(a.grad, grad_dtype(format), i, kCount);
    Staged codes(a.exp_avg, kCodes, i, kCount);
    Staged copy(a.copy, kBFloat16, has_copy ? i : 0, kCount);  // either kind has that width

    param.start_read(), grad.start_read(), codes.start_read();
    if (format & kMaster) copy.start_read();
    const Scales scales = *scales_at(a, i);
    if (may_be_shifted()) {
      param.finish_read(), grad.finish_read(), codes.finish_read();
      if (format & kMaster) copy.finish_read();
    }

    const Arrays in_registers{&param.chunk, &grad.chunk, &codes.chunk, nullptr, &copy.chunk};
    s.noise_key += uint32_t(i);  // the update adds an element's index, which here counts from `i`
    // A pack starts at an even element. Once the compiler knows that, two elements share the mixing of a
    // word.
    if (kCount > 1) s.noise_key &= ~1u;
    OPBUILD_UNROLL for (int k = 0; k < kCount; ++k) {
      update_coded_moments<Scalar>(in_registers, format, rates, scales, k, m[k], v[k]);
      const float direction = direction_of<Scalar>(m[k], v[k], s);
      forget_if_overflowed(m[k], v[k]);
      update_weights<Scalar>(in_registers, format, rates, s, k, direction,
                             weight_noise_at<Scalar>(format, s, k, v[k]));
    }
    param.write_back(may_be_shifted());
    if (has_copy) copy.write_back(may_be_shifted());
  }

  OPBUILD_DEVICE void raise(uint32_t& largest_m, uint32_t& largest_v) const {
    OPBUILD_UNROLL for (int k = 0; k < kCount; ++k) {
      largest_m = Scalar::word_max(largest_m, Scalar::bits(Scalar::abs(m[k])));
      largest_v = Scalar::word_max(largest_v, Scalar::bits(v[k]));
    }
  }

  OPBUILD_DEVICE void store(Scales scales, uint32_t step) const {
    Staged codes(slot.arrays.exp_avg, kCodes, i, kCount);
    const Arrays in_registers{nullptr, nullptr, &codes.chunk, nullptr, nullptr};
    const Scales inverse = inverse_of(scales);
    const uint32_t place = uint32_t(i) % kCodeBlock;
    OPBUILD_UNROLL for (int k = 0; k < kCount; ++k) {
      uint32_t for_m, for_v;
      dither_at<Scalar>(step, place + k, for_m, for_v);
      store_codes<Scalar>(in_registers, k, m[k], v[k], inverse, for_m, for_v);
    }
    codes.write_back(may_be_shifted());
    if (place == 0) *scales_at(slot.arrays, i) = scales;
  }
};

// The scales of the block that kLanes neighbouring threads share. Every thread of the warp must call this.
// When it returns, all of them have read the old scales.
template <int kLanes>
OPBUILD_DEVICE Scales shared_scales(uint32_t largest_m, uint32_t largest_v) {
  OPBUILD_UNROLL for (int distance = 1; distance < kLanes; distance *= 2) {
    largest_m = Scalar::word_max(largest_m, __shfl_xor_sync(kWholeWarp, largest_m, distance));
    largest_v = Scalar::word_max(largest_v, __shfl_xor_sync(kWholeWarp, largest_v, distance));
  }
  return scales_for(largest_m, largest_v);
}

template <int kPack>
OPBUILD_DEVICE void step_coded_tile(const Slot& slot, Tile tile, uint32_t format, const Rates& rates,
                                    const Schedule& schedule) {
  OPBUILD_ROLLED for (int k = threadIdx.x * kPack; k < tile.size; k += kThreads * kPack) {
    CodedPack<kPack> pack{slot, format, tile.begin + k};
    uint32_t largest_m = 0, largest_v = 0;
    pack.step(rates, schedule);
    pack.raise(largest_m, largest_v);
    pack.store(shared_scales<kCodeBlock / kPack>(largest_m, largest_v), schedule.step);
  }

  // A warp takes one block of the edges, two elements to a thread. The last block may be partial.
  static_assert(kCodeBlock == 2 * kWarp, "a thread has two elements of a block");
  const int first = threadIdx.x / kWarp * kCodeBlock, edge = first + threadIdx.x % kWarp;
  // This is tile.edges, worked out anew, as the loop above has no register to spare for it.
  const int edges = blockIdx.x == slot.first_tile ? slot.head + slot.tail : 0;
  if (first >= edges) return;
  CodedPack<1> packs[] = {{slot, format, edge_element(slot, edge)},
                          {slot, format, edge_element(slot, edge + kWarp)}};
  uint32_t largest_m = 0, largest_v = 0;
  OPBUILD_UNROLL for (int n = 0; n < 2; ++n) {
    if (edge + n * kWarp < edges) packs[n].step(rates, schedule);
    packs[n].raise(largest_m, largest_v);
  }
  const Scales scales = shared_scales<kWarp>(largest_m, largest_v);
  OPBUILD_UNROLL for (int n = 0; n < 2; ++n) {
    if (edge + n * kWarp < edges) packs[n].store(scales, schedule.step);
  }
}

// The edges are a head of one block, and a tail of less than a warp's packs and one more.
static_assert(kCodeBlock + (kWarp + 1) * 8 <= kThreads / kWarp * kCodeBlock, "the warps cover all the edges");

}  // namespace opbuild
