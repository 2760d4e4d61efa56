// The device code. Threads share nothing, so the tests can run this same source one thread at a time.
#pragma once

#include "../adam/update.h"
#include "batch.h"
#include "pack.h"

// Lets a kernel index its arguments where they are, without a private copy in each thread.
#if CUDART_VERSION >= 11070 && defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 700
#define OPBUILD_IN_PLACE __grid_constant__
#else
#define OPBUILD_IN_PLACE
#endif

namespace opbuild {

constexpr int kSumBlocks = 1024;

__device__ __forceinline__ const Slot& slot_of(const Batch& batch, uint32_t tile) {
  uint32_t low = 0, high = batch.count;
  while (high - low > 1) {
    const uint32_t middle = (low + high) / 2;
    if (batch.slots[middle].first_tile <= tile) {
      low = middle;
    } else {
      high = middle;
    }
  }
  return batch.slots[low];
}

// A tile's elements are [begin, end). Those below `packed` go in whole packs, the rest one by one.
struct Tile {
  int64_t begin, packed, end;
};

__device__ __forceinline__ Tile tile_of(const Slot& slot, uint32_t tile, int lanes, uintptr_t addresses) {
  const int64_t begin = int64_t(tile - slot.first_tile) * kTile;
  const int size = int(slot.numel - begin < kTile ? slot.numel - begin : kTile);
  return {begin, begin + (addresses % 16 == 0 ? size / lanes * lanes : 0), begin + size};
}

template <uint32_t kFormat>
__global__ void __launch_bounds__(kThreads) step_kernel(const OPBUILD_IN_PLACE Batch batch) {
  constexpr int kLanes = kFormat == kAllFloat32 ? 4 : 8;
  const uint32_t format = kFormat == kAnyFormat ? batch.format : kFormat;
  const Slot& slot = slot_of(batch, blockIdx.x);
  const Arrays a = slot.arrays;
  const Schedule schedule = slot.schedule;
  Rates rates = batch.rates;
  if (batch.scale_at) rates.grad_scale = *batch.scale_at;
  const Tile tile = tile_of(slot, blockIdx.x, kLanes,
                            uintptr_t(a.param) | uintptr_t(a.grad) | uintptr_t(a.exp_avg) |
                                uintptr_t(a.exp_avg_sq) | uintptr_t(a.copy));
  OPBUILD_ROLLED for (int64_t i = tile.begin + threadIdx.x * kLanes; i < tile.packed;
                      i += kThreads * kLanes) {
    update<Pack<kLanes>>(a, format, rates, schedule, i);
  }
  OPBUILD_ROLLED for (int64_t i = tile.packed + threadIdx.x; i < tile.end; i += kThreads) {
    update<Scalar>(a, format, rates, schedule, i);
  }
}

// Each thread adds to a sum of its own, so no atomic makes the order, and with it the bits, vary.
__global__ void __launch_bounds__(kThreads) sum_squares_kernel(const OPBUILD_IN_PLACE Batch batch) {
  constexpr int kLanes = 8;
  const Dtype dtype = grad_dtype(batch.format);
  double total = 0;
  for (uint32_t t = blockIdx.x; t < batch.tiles; t += gridDim.x) {
    const Slot& slot = slot_of(batch, t);
    void* grad = slot.arrays.grad;
    const Tile tile = tile_of(slot, t, kLanes, uintptr_t(grad));
    float sum = 0;
    OPBUILD_ROLLED for (int64_t i = tile.begin + threadIdx.x * kLanes; i < tile.packed;
                        i += kThreads * kLanes) {
      const Pack<kLanes>::F g =
          times<Pack<kLanes>>(load<Pack<kLanes>>(grad, dtype, i), batch.rates.grad_scale);
      OPBUILD_UNROLL for (int k = 0; k < kLanes; ++k) sum += Scalar::mul(g.at[k], g.at[k]);
    }
    OPBUILD_ROLLED for (int64_t i = tile.packed + threadIdx.x; i < tile.end; i += kThreads) {
      const float g = times<Scalar>(load<Scalar>(grad, dtype, i), batch.rates.grad_scale);
      sum += Scalar::mul(g, g);
    }
    total += sum;
  }
  batch.sums[blockIdx.x * kThreads + threadIdx.x] += total;
}

}  // namespace opbuild
