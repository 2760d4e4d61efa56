// Enough of CUDA to compile csrc/fused_adam.cu for the host, and run it block by block and thread by thread.
#pragma once

#include <stddef.h>
#include <stdint.h>

#define __global__ static
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(threads)

struct dim3 {
  explicit dim3(unsigned x = 1) : x(x) {}
  unsigned x;
};
struct alignas(16) uint4 {  // so UBSan stops at a wide access that a GPU would fault on
  uint32_t x, y, z, w;
};
enum cudaError_t : int { cudaSuccess, cudaErrorInvalidValue, cudaErrorInvalidConfiguration = 9 };
typedef struct Stream* cudaStream_t;

static dim3 gridDim, blockIdx, threadIdx;

extern "C" {
inline __attribute__((visibility("default"), used)) int64_t emulator_launches, emulator_stream,
    emulator_error;
}

inline cudaError_t cudaSetDevice(int) { return cudaSuccess; }
inline const char* cudaGetErrorString(cudaError_t) { return "an emulated failure"; }

template <class Argument>
cudaError_t cudaLaunchKernel(void (*kernel)(Argument), dim3 grid, dim3 block, void** arguments, size_t,
                             cudaStream_t stream) {
  if (emulator_error) return cudaError_t(emulator_error);
  if (grid.x == 0 || grid.x > INT32_MAX || block.x > 1024) return cudaErrorInvalidConfiguration;
  ++emulator_launches;
  emulator_stream = int64_t(stream);
  gridDim = grid;
  for (blockIdx.x = grid.x; blockIdx.x-- > 0;) {  // backwards: a GPU promises no order
    for (threadIdx.x = 0; threadIdx.x < block.x; ++threadIdx.x) kernel(*static_cast<Argument*>(arguments[0]));
  }
  return cudaSuccess;
}
