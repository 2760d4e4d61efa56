// fused_adam as nvcc builds it: queues the kernels on the caller's stream through CUDA's runtime.
#include <cuda_runtime.h>

#include "cuda/batching.h"
#include "cuda/kernels.cuh"

using namespace opbuild;

namespace {

struct RuntimeLauncher {
  const Call& call;

  int launch(int kernel, uint32_t blocks, uint32_t threads, void* argument) const {
    // As untyped pointers: the overloads that take a function differ between versions of CUDA.
#define ADDRESS(name, unused) reinterpret_cast<const void*>(name),
    const void* const kernels[kKernels] = {OPBUILD_STEP_KERNELS(ADDRESS) OPBUILD_OTHER_KERNELS(ADDRESS)};
    return cudaLaunchKernel(kernels[kernel], dim3(blocks), dim3(threads), &argument, 0,
                            cudaStream_t(call.stream));
  }
};

// The runtime is linked statically, so it may have to be told the device itself. The caller restores the old
// one. Setting the device that is current already would replace a green context with the primary one.
cudaError_t make_current(int device) {
  int current;
  if (const cudaError_t error = cudaGetDevice(&current)) return error;
  return current == device ? cudaSuccess : cudaSetDevice(device);
}

}  // namespace

OPBUILD_EXPORT int opbuild_step(const Call* call) {
  if (const cudaError_t error = make_current(call->device)) return error;
  return queue_step(*call, RuntimeLauncher{*call});
}

OPBUILD_EXPORT int opbuild_norm(const Call* call, int32_t bucket, double limit, double* scratch, Norm* out) {
  if (const cudaError_t error = make_current(call->device)) return error;
  return queue_norm(*call, bucket, limit, scratch, out, RuntimeLauncher{*call});
}

OPBUILD_EXPORT const char* opbuild_error_text(int error) { return cudaGetErrorString(cudaError_t(error)); }
