// The device code. nvcc and NVRTC both compile it, so it includes nothing of the host's.
#pragma once

#include "../adam/update.h"
#include "../simd/scalar.h"
#include "blocks.cuh"
#include "scalars.cuh"

// `blocks` must fit on a multiprocessor at once, which caps the registers of each thread.
#define OPBUILD_KERNEL(name, blocks) \
  extern "C" __global__ void __launch_bounds__(kThreads, blocks) name(const OPBUILD_IN_PLACE Batch batch)

namespace opbuild {

// Updates kCount elements from `i`. All loads are issued before the first is used, so that they overlap.
template <int kCount>
OPBUILD_DEVICE void step_elements(const Slot& slot, uint32_t format, const Rates& rates, Schedule schedule,
                                  int64_t i) {
  const Arrays& a = slot.arrays;
  const bool has_copy = copy_dtype(format) != kAbsent, shifted = kCount > 1 && slot.shifted;
  Staged param(a.param, param_dtype(format), i, kCount);
  Staged grad(a.grad, grad_dtype(format), i, kCount);
  Staged exp_avg(a.exp_avg, moment_dtype(format), i, kCount);
  Staged exp_avg_sq(a.exp_avg_sq, moment_dtype(format), i, kCount);
  Staged copy(a.copy, kBFloat16, has_copy ? i : 0, kCount);  // either kind has that width

  param.start_read(), grad.start_read(), exp_avg.start_read(), exp_avg_sq.start_read();
  if (format & kMaster) copy.start_read();
  if (shifted) {  // never in exp_avg: the host lets the body start where that is aligned
    param.finish_read(), grad.finish_read(), exp_avg_sq.finish_read();
    if (format & kMaster) copy.finish_read();
  }

  const Arrays in_registers{&param.chunk, &grad.chunk, &exp_avg.chunk, &exp_avg_sq.chunk, &copy.chunk};
  schedule.noise_key += uint32_t(i);  // the update adds an element's index, which here counts from `i`
  const auto update_all = [&](uint32_t parity) {
    schedule.noise_key = (schedule.noise_key & ~1u) + parity;
    OPBUILD_UNROLL for (int k = 0; k < kCount; ++k) update<Scalar>(in_registers, format, rates, schedule, k);
  };
  // Two elements share a word of noise. Only where the compiler knows which two does it mix each word once,
  // and eight words would not fit in the registers.
  if (kCount == 8 && (format & kStochastic)) {
    schedule.noise_key & 1 ? update_all(1) : update_all(0);
  } else {
    update_all(schedule.noise_key & 1);
  }

  exp_avg.write_back(false), exp_avg_sq.write_back(shifted), param.write_back(shifted);
  if (has_copy) copy.write_back(shifted);
}

template <uint32_t kFormat>
OPBUILD_DEVICE void step_tile(const Batch& batch) {
  constexpr int kPack = pack_size(kFormat);
  const uint32_t format = is_for_any(kFormat) ? batch.format : kFormat;
  const Slot& slot = slot_of(batch, blockIdx.x);
  const Tile tile = tile_of(slot, blockIdx.x);
  Rates rates = batch.rates;
  rates.changes_grad = true;  // on a GPU a product costs less than a branch
  Schedule schedule = slot.schedule;
  if (batch.prepared) {
    const Prepared prepared = batch.prepared[schedule.step];
    if (prepared.is_skipped) return;
    schedule = prepared.schedule, rates.grad_scale = prepared.grad_scale, rates.decay = prepared.decay;
  }
  if (batch.scale_at) rates.grad_scale *= *batch.scale_at;
  if constexpr (is_coded(kFormat)) {
    step_coded_tile<kPack>(slot, tile, format, rates, schedule);
  } else {
    OPBUILD_ROLLED for (int k = threadIdx.x * kPack; k < tile.size; k += kThreads * kPack) {
      step_elements<kPack>(slot, format, rates, schedule, tile.begin + k);
    }
    OPBUILD_ROLLED for (int edge = threadIdx.x; edge < tile.edges; edge += kThreads) {
      step_elements<1>(slot, format, rates, schedule, edge_element(slot, edge));
    }
  }
}

// Four blocks keep 48 KB of loads or more in flight, which the fastest memory needs. The kernels for any
// format would spill under that cap.
#define OPBUILD_DEFINE_STEP(name, format) \
  OPBUILD_KERNEL(name, is_for_any(format) ? 3 : 4) { step_tile<format>(batch); }
OPBUILD_STEP_KERNELS(OPBUILD_DEFINE_STEP)

template <Dtype kDtype, int kCount>
OPBUILD_DEVICE float squares_in(Chunk chunk, float scale) {
  float sum = 0;
  OPBUILD_UNROLL for (int k = 0; k < kCount; ++k) {
    const float g = times<Scalar>(load<Scalar>(&chunk, kDtype, k), scale);
    sum += Scalar::mul(g, g);
  }
  return sum;
}

// This thread's share of one tile. Here the host lets the body start where the gradient is aligned.
template <Dtype kDtype>
OPBUILD_DEVICE float squares_in_tile(const Slot& slot, uint32_t t, float scale) {
  const Tile tile = tile_of(slot, t);
  constexpr int kPack = kWidestAccess / width_of(kDtype), kPacks = kTile / kThreads / kPack;
  const auto gradient_at = [&](int64_t i) {
    return static_cast<char*>(element(slot.arrays.grad, kDtype, i));
  };
  Chunk packs[kPacks] = {};
  OPBUILD_UNROLL for (int n = 0; n < kPacks; ++n) {
    const int k = (n * kThreads + threadIdx.x) * kPack;
    if (k < tile.size) packs[n] = read(gradient_at(tile.begin + k), kWidestAccess);
  }
  float sum = 0;
  OPBUILD_UNROLL for (int n = 0; n < kPacks; ++n) {
    if ((n * kThreads + int(threadIdx.x)) * kPack < tile.size)
      sum += squares_in<kDtype, kPack>(packs[n], scale);
  }
  OPBUILD_ROLLED for (int edge = threadIdx.x; edge < tile.edges; edge += kThreads) {
    sum += squares_in<kDtype, 1>(read(gradient_at(edge_element(slot, edge)), width_of(kDtype)), scale);
  }
  return sum;
}

// Each warp adds to a sum of its own, so no atomic makes the order, and with it the bits, vary.
OPBUILD_KERNEL(sum_squares, 4) {
  const Dtype dtype = grad_dtype(batch.format);
  float scale = batch.rates.grad_scale;
  if (batch.loss_scale_at) scale = Scalar::div(scale, *batch.loss_scale_at);
  double total = 0;
  for (uint32_t t = blockIdx.x; t < batch.tiles; t += gridDim.x) {
    const Slot& slot = slot_of(batch, t);
    total += dtype == kFloat32    ? squares_in_tile<kFloat32>(slot, t, scale)
             : dtype == kBFloat16 ? squares_in_tile<kBFloat16>(slot, t, scale)
                                  : squares_in_tile<kFloat16>(slot, t, scale);
  }
  total = sum_over_warp(total);
  const uint32_t warp = (blockIdx.x * kThreads + threadIdx.x) / kWarp;
  if (threadIdx.x % kWarp == kWarp - 1)
    batch.sums[warp] = warp < batch.sums_begun ? batch.sums[warp] + total : total;
}

}  // namespace opbuild
