// Runs one of fused_adam's translated kernels, which may touch only the arrays that its batch names.
#pragma once

#include <stdlib.h>

#include "cuda/batch.h"
#include "machine.h"

inline std::vector<machine::Region> regions_of(const opbuild::Batch& batch) {
  using namespace opbuild;
  std::vector<machine::Region> regions;
  const auto allow = [&](const void* start, int64_t bytes, bool is_writable) {
    if (start) regions.push_back({u64(start), u64(start) + bytes, is_writable});
  };
  allow(batch.scale_at, sizeof(float), false);
  allow(batch.sums, kSumBlocks * kThreads / kWarp * sizeof(double), true);
  const uint32_t format = batch.format;
  for (uint32_t n = 0; n < batch.count; ++n) {
    const Arrays& a = batch.slots[n].arrays;
    const int64_t numel = batch.slots[n].head + batch.slots[n].body + batch.slots[n].tail;
    const int64_t moment_bytes = numel * width_of(moment_dtype(format));
    allow(a.grad, numel * width_of(grad_dtype(format)), false);
    if (batch.sums) continue;
    allow(a.param, numel * width_of(param_dtype(format)), true);
    allow(a.copy, numel * width_of(copy_dtype(format)), true);
    allow(a.exp_avg, moment_bytes, true);
    allow(a.exp_avg_sq, is_coded(format) ? (numel + kCodeBlock - 1) / kCodeBlock * 8 : moment_bytes, true);
  }
  return regions;
}

inline machine::Fault launch(const Kernel& kernel, u32 blocks, u32 threads, const void* argument) {
  if (kernel.argument_size != sizeof(opbuild::Batch)) abort();  // it is from another version of CUDA
  return machine::run(kernel, blocks, threads, argument,
                      regions_of(*static_cast<const opbuild::Batch*>(argument)));
}
