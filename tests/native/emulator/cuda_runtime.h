// Enough of CUDA's runtime to compile csrc/fused_adam_nvcc.cu for the host.
#pragma once

#include "cuda/batch.h"
#include "device.h"

enum cudaError_t : int { cudaSuccess, cudaErrorInvalidConfiguration = 9 };
typedef struct Stream* cudaStream_t;

// Launches fail with `emulator_error` once `emulator_launches` has reached `emulator_fails_from`.
extern "C" {
inline __attribute__((visibility("default"), used)) int64_t emulator_launches, emulator_stream,
    emulator_error, emulator_fails_from;
}

inline cudaError_t cudaSetDevice(int) { return cudaSuccess; }
inline const char* cudaGetErrorString(cudaError_t) { return "an emulated failure"; }

static cudaError_t cudaLaunchKernel(const void* function, dim3 grid, dim3 block, void** arguments, size_t,
                                    cudaStream_t stream) {
  if (emulator_error && emulator_launches >= emulator_fails_from) return cudaError_t(emulator_error);
  if (grid.x == 0 || grid.x > INT32_MAX || block.x > 1024) return cudaErrorInvalidConfiguration;
  ++emulator_launches;
  emulator_stream = int64_t(stream);
  const auto kernel = reinterpret_cast<void (*)(opbuild::Batch)>(const_cast<void*>(function));
  run_grid(kernel, grid.x, block.x, *static_cast<opbuild::Batch*>(arguments[0]));
  return cudaSuccess;
}
