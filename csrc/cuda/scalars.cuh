// The two small kernels that work out on the GPU what the host would otherwise have to wait for.
#pragma once

#include "../simd/scalar.h"
#include "chunk.cuh"

namespace opbuild {

// The last lane gets the sum over the whole warp.
OPBUILD_DEVICE double sum_over_warp(double total) {
  OPBUILD_UNROLL for (int distance = 1; distance < kWarp; distance *= 2) {
    total += __shfl_up_sync(kWholeWarp, total, distance);
  }
  return total;
}

OPBUILD_DEVICE float gradient_scale(const Scaling& scaling) {
  return scaling.loss_scale_at ? Scalar::div(scaling.scale, *scaling.loss_scale_at) : scaling.scale;
}

OPBUILD_DEVICE bool has_overflowed(const Scaling& scaling) {
  return scaling.overflow_at && *scaling.overflow_at != 0;
}

// One warp adds up what sum_squares has left, in a fixed order.
extern "C" __global__ void __launch_bounds__(kWarp) finish_norm(const NormTotals totals) {
  constexpr int kAtOnce = 32;  // loads in flight for each thread
  double squares = 0;
  OPBUILD_ROLLED for (uint32_t first = threadIdx.x; first < totals.count; first += kAtOnce * kWarp) {
    double parts[kAtOnce] = {};
    OPBUILD_UNROLL for (int n = 0; n < kAtOnce; ++n) {
      if (first + n * kWarp < totals.count) parts[n] = totals.sums[first + n * kWarp];
    }
    OPBUILD_UNROLL for (int n = 0; n < kAtOnce; ++n) squares += parts[n];
  }
  squares = sum_over_warp(squares);
  if (threadIdx.x != kWarp - 1) return;
  if (has_overflowed(totals.scaling)) squares = Scalar::from_bits(0x7f800000u);  // infinite, and never NaN
  *totals.out = norm_of(squares, totals.limit, gradient_scale(totals.scaling));
}

// Each thread advances one parameter's count, and prepares the constants of that parameter's step. The step
// kernels cannot do this themselves: a block could not tell whether another had advanced the count already.
extern "C" __global__ void __launch_bounds__(kThreads) advance_counts(const OPBUILD_IN_PLACE Counts counts) {
  const uint32_t row = blockIdx.x * kThreads + threadIdx.x;
  if (row >= counts.count || !counts.counters[row]) return;
  Group group = counts.group;
  if (group.lr_at) {
    group.lr = group.lr_is_double ? *static_cast<const double*>(group.lr_at)
                                  : *static_cast<const float*>(group.lr_at);
  }
  const int64_t step = int64_t(*counts.counters[row]) + 1;
  const bool is_skipped = has_overflowed(counts.scaling);
  const Rates rates = rates_of(group, gradient_scale(counts.scaling));
  counts.prepared[row] = {schedule_of(group, step), rates.grad_scale, rates.decay, is_skipped};
  if (!is_skipped) *counts.counters[row] = stored_count(step);
}

}  // namespace opbuild
