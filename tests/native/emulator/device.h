// Enough of CUDA's device side to run csrc/cuda/kernels.cuh on the host, block by block and thread by thread.
#pragma once

#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(threads, blocks)

extern "C" {
inline __attribute__((visibility("default"), used)) int64_t emulator_wide_bytes;
}

struct dim3 {
  explicit dim3(unsigned x = 1) : x(x) {}
  unsigned x;
};

// Aligned as on a GPU, so that UBSan stops at an access that would fault there. Each copy is one access.
template <int kBytes>
struct alignas(kBytes) WideAccess {
  WideAccess() = default;
  WideAccess(const WideAccess&) { emulator_wide_bytes += kBytes; }
  void operator=(const WideAccess&) { emulator_wide_bytes += kBytes; }
};
struct uint2 : WideAccess<8> {
  uint2(uint32_t x, uint32_t y) : x(x), y(y) {}
  uint32_t x, y;
};
struct uint4 : WideAccess<16> {
  uint4(uint32_t x, uint32_t y, uint32_t z, uint32_t w) : x(x), y(y), z(z), w(w) {}
  uint32_t x, y, z, w;
};
static_assert(sizeof(uint2) == 8 && sizeof(uint4) == 16, "the counting base takes no room");

static dim3 gridDim, blockIdx, threadIdx;

inline uint32_t __funnelshift_r(uint32_t low, uint32_t high, int bits) {
  return uint32_t((uint64_t(high) << 32 | low) >> bits % 32);
}

// What each lane of the current warp has offered to its shuffles. Earlier lanes have always run already.
constexpr int kMostShuffles = 256;
static uint64_t offered[32][kMostShuffles];
static int shuffles[32];

template <class T>
static T __shfl_up_sync(unsigned mask, T value, int distance) {
  const int lane = threadIdx.x % 32, nth = shuffles[lane]++;
  if (mask != ~0u || nth == kMostShuffles) abort();
  memcpy(&offered[lane][nth], &value, sizeof value);
  if (lane >= distance) memcpy(&value, &offered[lane - distance][nth], sizeof value);
  return value;
}

template <class Argument>
static void run_grid(void (*kernel)(Argument), unsigned blocks, unsigned threads, const Argument& argument) {
  gridDim.x = blocks;
  for (blockIdx.x = blocks; blockIdx.x-- > 0;) {  // backwards: a GPU promises no order
    for (threadIdx.x = 0; threadIdx.x < threads; ++threadIdx.x) {
      const int lane = threadIdx.x % 32;
      shuffles[lane] = 0;
      kernel(argument);
      if (shuffles[lane] != shuffles[0]) abort();  // a lane that misses a shuffle leaves its warp undefined
    }
  }
}
