// Runs one of fused_adam's translated kernels, which may touch only the arrays that its argument names.
#pragma once

#include <stdlib.h>

#include <string>

#include "cuda/batch.h"
#include "machine.h"

struct Regions : std::vector<machine::Region> {
  void allow(const void* start, int64_t bytes, bool is_writable) {
    if (start && bytes) push_back({u64(start), u64(start) + bytes, is_writable});
  }
  void allow(const opbuild::Scaling& scaling) {
    allow(scaling.loss_scale_at, sizeof(float), false);
    allow(scaling.overflow_at, sizeof(float), false);
  }
};

inline Regions regions_of(const opbuild::Batch& batch) {
  using namespace opbuild;
  Regions regions;
  regions.allow(batch.sums ? batch.loss_scale_at : batch.scale_at, sizeof(float), false);
  regions.allow(batch.sums, kSumBlocks * kThreads / kWarp * sizeof(double), true);
  const uint32_t format = batch.format;
  for (uint32_t n = 0; n < batch.count; ++n) {
    const Arrays& a = batch.slots[n].arrays;
    const int64_t numel = batch.slots[n].head + batch.slots[n].body + batch.slots[n].tail;
    const int64_t moment_bytes = numel * width_of(moment_dtype(format));
    const int64_t scale_bytes = (numel + kCodeBlock - 1) / kCodeBlock * 8;
    regions.allow(a.grad, numel * width_of(grad_dtype(format)), false);
    if (batch.sums) continue;
    if (batch.prepared) regions.allow(batch.prepared + batch.slots[n].schedule.step, sizeof(Prepared), false);
    regions.allow(a.param, numel * width_of(param_dtype(format)), true);
    regions.allow(a.copy, numel * width_of(copy_dtype(format)), true);
    regions.allow(a.exp_avg, moment_bytes, true);
    regions.allow(a.exp_avg_sq, is_coded(format) ? scale_bytes : moment_bytes, true);
  }
  return regions;
}

inline Regions regions_of(const opbuild::NormTotals& totals) {
  Regions regions;
  regions.allow(totals.scaling);
  regions.allow(totals.sums, totals.count * sizeof(double), false);
  regions.allow(totals.out, sizeof *totals.out, true);
  return regions;
}

inline Regions regions_of(const opbuild::Counts& counts) {
  Regions regions;
  regions.allow(counts.scaling);
  regions.allow(counts.group.lr_at, counts.group.lr_is_double ? sizeof(double) : sizeof(float), false);
  regions.allow(counts.prepared, counts.count * sizeof *counts.prepared, true);
  for (uint32_t n = 0; n < counts.count; ++n) regions.allow(counts.counters[n], sizeof(float), true);
  return regions;
}

template <class Argument>
Regions regions_in(const Kernel& kernel, const void* argument) {
  if (kernel.argument_size != sizeof(Argument)) abort();  // the kernel is from another version of CUDA
  return regions_of(*static_cast<const Argument*>(argument));
}

inline Regions regions_for(const Kernel& kernel, const void* argument) {
#define IF_IT_IS(kernel_name, Argument) \
  if (kernel.name == std::string(#kernel_name)) return regions_in<opbuild::Argument>(kernel, argument);
  OPBUILD_OTHER_KERNELS(IF_IT_IS)
  return regions_in<opbuild::Batch>(kernel, argument);
}

inline machine::Fault launch(const Kernel& kernel, u32 blocks, u32 threads, const void* argument) {
  return machine::run(kernel, blocks, threads, argument, regions_for(kernel, argument));
}
