// The fused_adam library: queues the shared update on the caller's stream and never waits for it.
#include "cuda/kernels.cuh"

using namespace opbuild;

namespace {

int launch(void (*kernel)(Batch), uint32_t blocks, Batch& batch, const Call& call) {
  void* arguments[] = {&batch};
  return cudaLaunchKernel(kernel, dim3(blocks), dim3(kThreads), arguments, 0, cudaStream_t(call.stream));
}

}  // namespace

// The runtime is linked statically, so it must be told the device itself. The caller restores the old one.
OPBUILD_EXPORT int opbuild_step(const Call* call) {
  if (const cudaError_t error = cudaSetDevice(call->device)) return error;
  const auto launch_step = [&](Batch& batch) {
    void (*kernel)(Batch) = nullptr;
    with_one_of<kAllFloat32, make_format(kBFloat16, kBFloat16, kFloat32), kAllBFloat16>(
        batch.format, [&](auto fixed) { kernel = step_kernel<decltype(fixed)::value>; });
    return launch(kernel, batch.tiles, batch, *call);
  };
  return for_each_round(*call, [&](int64_t first, int64_t last) {
    return for_each_batch(
        *call, first, last, [](const Row&) { return true; }, launch_step);
  });
}

OPBUILD_EXPORT int64_t opbuild_sum_slots() { return kSumBlocks * kThreads; }

OPBUILD_EXPORT int opbuild_sum_squares(const Call* call, int32_t bucket, double* sums) {
  if (const cudaError_t error = cudaSetDevice(call->device)) return error;
  const auto in_bucket = [&](const Row& row) { return row.bucket == bucket; };
  return for_each_batch(*call, 0, call->count, in_bucket, [&](Batch& batch) {
    batch.sums = sums;
    return launch(sum_squares_kernel, batch.tiles < kSumBlocks ? batch.tiles : kSumBlocks, batch, *call);
  });
}

OPBUILD_EXPORT const char* opbuild_error_text(int error) { return cudaGetErrorString(cudaError_t(error)); }
