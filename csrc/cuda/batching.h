// The host's half of fused_adam, for both compilers: packs a call's rows into batches, and queues them.
//
// A Launcher has launch(kernel, blocks, threads, argument), which returns 0 or CUDA's error code. Kernels are
// numbered in the order of OPBUILD_STEP_KERNELS, and then of OPBUILD_OTHER_KERNELS.
#pragma once

#include "../adam/schedules.h"
#include "batch.h"

namespace opbuild {

#define OPBUILD_KERNEL_FORMAT(name, format) format,
constexpr uint32_t kKernelFormats[] = {OPBUILD_STEP_KERNELS(OPBUILD_KERNEL_FORMAT)};
enum { kSumKernel = sizeof kKernelFormats / sizeof *kKernelFormats, kFinishKernel, kCountsKernel, kKernels };

constexpr int64_t kMostTiles = 0x7fffffff;  // blocks in one launch
constexpr int kInvalidValue = 1;            // the same code in CUDA's runtime and in its driver
constexpr int kCacheLine = 128;

inline int step_kernel_for(uint32_t format) {
  int kernel = 0;
  const uint32_t any = is_coded(format) ? kAnyCodedFormat : kAnyFormat;
  while (kKernelFormats[kernel] != format && kKernelFormats[kernel] != any) ++kernel;
  return kernel;
}

inline int elements_before_cache_line(const void* array, Dtype dtype) {
  return int(-uintptr_t(array) % kCacheLine) / width_of(dtype);
}

// Gives the body as many whole `granule`s as lie between `head` and a `margin` at the end.
inline Slot split(const Row& row, int head, int granule, int margin) {
  Slot slot{};
  slot.arrays = row.arrays;
  slot.head = uint8_t(head < row.numel ? head : row.numel);
  const int64_t room = row.numel - slot.head - margin;
  slot.body = room > 0 ? room / granule * granule : 0;
  slot.tail = uint16_t(row.numel - slot.head - slot.body);
  return slot;
}

inline Slot slot_for_step(const Row& row) {
  const Arrays& a = row.arrays;
  const Dtype moments = moment_dtype(row.format);
  const int pack = pack_size(kKernelFormats[step_kernel_for(row.format)]);
  // Blocks of codes count from a tensor's first element, so there the body must start with one.
  const bool has_codes = is_coded(row.format);
  int head = has_codes ? 0 : elements_before_cache_line(a.exp_avg, moments);
  const auto is_shifted = [&](const void* array, Dtype dtype) {
    return array && (uintptr_t(array) / width_of(dtype) + head) % pack != 0;
  };
  const bool shifted =
      is_shifted(a.param, param_dtype(row.format)) || is_shifted(a.grad, grad_dtype(row.format)) ||
      is_shifted(has_codes ? a.exp_avg : a.exp_avg_sq, moments) || is_shifted(a.copy, copy_dtype(row.format));
  // A shifted read takes in up to a pack on either side, and that must lie inside the array too.
  if (shifted && head < pack) head += kCacheLine / width_of(moments);
  static_assert(kCacheLine / width_of(kCodes) == kCodeBlock, "that head is a whole block of codes");
  Slot slot = split(row, head, kWarp * pack, shifted ? pack : 0);
  slot.shifted = shifted;
  return slot;
}

inline Slot slot_for_sum(const Row& row) {
  const Dtype dtype = grad_dtype(row.format);
  return split(row, elements_before_cache_line(row.arrays.grad, dtype), kWidestAccess / width_of(dtype), 0);
}

// Calls launch(batch) until every wanted row from `first` to `last` is covered, or a launch fails.
template <class Wanted, class Launch>
int for_each_batch(const Call& call, int64_t first, int64_t last, Wanted wanted, Slot (*slot_for)(const Row&),
                   Launch launch) {
  const Scratch<bool> packed(last - first);
  if (!packed) return kOutOfMemory;
  const auto waiting = [&](int64_t i) {
    return !packed[i - first] && takes_part(call.rows[i], call) && wanted(call.rows[i]);
  };
  Schedules schedules(call);
  Batch batch{};
  int64_t row_in_slot[kSlots];
  batch.scale_at = call.scale_at, batch.loss_scale_at = call.loss_scale_at;
  for (int64_t lead = first; lead < last; ++lead) {
    if (!waiting(lead)) continue;
    const int32_t group = call.rows[lead].group;
    const bool is_prepared = call.rows[lead].step == kCountOnDevice;
    batch.prepared = is_prepared ? call.prepared : nullptr;
    batch.format = call.rows[lead].format;
    batch.rates = rates_of(call.groups[group], call.scale);
    batch.count = batch.tiles = 0;
    for (int64_t i = lead; i < last && batch.count < kSlots; ++i) {
      const Row& row = call.rows[i];
      if (!waiting(i) || row.format != batch.format || (row.step == kCountOnDevice) != is_prepared) continue;
      if (row.group != group) break;  // a group's rows are adjacent
      Slot slot = slot_for(row);
      const int64_t tiles = slot.body ? (slot.body + kTile - 1) / kTile : 1;
      if (tiles > kMostTiles) return kInvalidValue;
      if (batch.tiles + tiles > kMostTiles) break;
      slot.schedule = is_prepared ? Schedule{0, 0, 0, uint32_t(i)} : schedules.of(i);
      slot.first_tile = batch.tiles;
      row_in_slot[batch.count] = i;
      batch.slots[batch.count++] = slot;
      batch.tiles += uint32_t(tiles);
      packed[i - first] = true;
    }
    if (const int error = launch(batch)) return error;
    for (uint32_t k = 0; call.queued && k < batch.count; ++k) call.queued[row_in_slot[k]] = true;
  }
  return 0;
}

inline Scaling scaling_of(const Call& call) { return {call.loss_scale_at, call.overflow_at, call.scale}; }

// Queues the advance of every count that lies on the GPU. The count of an empty parameter advances too.
template <class Launcher>
int queue_counts(const Call& call, const Launcher& launcher) {
  const auto is_counted = [&](const Row& row) {
    return row.step == kCountOnDevice && row.device == call.device;
  };
  for (int64_t first = 0; first < call.count; ++first) {
    if (!is_counted(call.rows[first])) continue;
    const int32_t group = call.rows[first].group;
    Counts counts{{}, call.prepared + first, call.groups[group], scaling_of(call), 0};
    for (int k = 0; k < kCounters && first + k < call.count; ++k) {
      const Row& row = call.rows[first + k];
      if (!is_counted(row)) continue;
      if (row.group != group) break;
      counts.counters[k] = static_cast<float*>(row.counter);
      counts.count = k + 1;
    }
    const uint32_t blocks = (counts.count + kThreads - 1) / kThreads;
    if (const int error = launcher.launch(kCountsKernel, blocks, kThreads, &counts)) return error;
    first += counts.count - 1;
  }
  return 0;
}

template <class Launcher>
int queue_step(const Call& call, const Launcher& launcher) {
  if (const int error = call.prepared ? queue_counts(call, launcher) : 0) return error;
  const auto every_row = [](const Row&) { return true; };
  const auto launch = [&](Batch& batch) {
    return launcher.launch(step_kernel_for(batch.format), batch.tiles, kThreads, &batch);
  };
  return for_each_round(call, [&](int64_t first, int64_t last) {
    return for_each_batch(call, first, last, every_row, slot_for_step, launch);
  });
}

template <class Launcher>
int queue_norm(const Call& call, int32_t bucket, double limit, double* sums, Norm* out,
               const Launcher& launcher) {
  NormTotals totals{scaling_of(call), sums, out, limit, 0};
  const auto in_bucket = [&](const Row& row) { return row.bucket == bucket; };
  const int error = for_each_batch(call, 0, call.count, in_bucket, slot_for_sum, [&](Batch& batch) {
    const uint32_t blocks = batch.tiles < kSumBlocks ? batch.tiles : kSumBlocks;
    const uint32_t warps = blocks * (kThreads / kWarp);
    batch.sums = sums, batch.sums_begun = totals.count;
    if (warps > totals.count) totals.count = warps;
    return launcher.launch(kSumKernel, blocks, kThreads, &batch);
  });
  return error ? error : launcher.launch(kFinishKernel, 1, kWarp, &totals);
}

}  // namespace opbuild

OPBUILD_EXPORT const uint32_t* opbuild_formats() { return opbuild::kKernelFormats; }

OPBUILD_EXPORT int64_t opbuild_sum_slots() {
  return opbuild::kSumBlocks * opbuild::kThreads / opbuild::kWarp;
}
