// The CUDA kernel of torch.ops.shipped_op.cube.
#include <torch/csrc/stable/accelerator.h>
#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>

using torch::stable::Tensor;

static __global__ void cube_kernel(const float* from, float* to, int64_t count) {
  const int64_t i = blockIdx.x * int64_t{blockDim.x} + threadIdx.x;
  if (i < count) to[i] = from[i] * from[i] * from[i];
}

static Tensor cube(const Tensor& input) {
  STD_TORCH_CHECK(input.scalar_type() == torch::headeronly::ScalarType::Float, "cube takes float32");
  const torch::stable::accelerator::DeviceGuard guard(input.get_device_index());
  const Tensor x = torch::stable::contiguous(input), result = torch::stable::empty_like(x);
  if (x.numel() == 0) return result;
  const auto stream = torch::stable::accelerator::getCurrentStream(x.get_device_index());
  cube_kernel<<<(x.numel() + 255) / 256, 256, 0, static_cast<cudaStream_t>(stream.nativeHandle())>>>(
      x.const_data_ptr<float>(), result.mutable_data_ptr<float>(), x.numel());
  const cudaError_t status = cudaGetLastError();
  STD_TORCH_CHECK(status == cudaSuccess, cudaGetErrorString(status));
  return result;
}

STABLE_TORCH_LIBRARY_IMPL(shipped_op, CUDA, library) { library.impl("cube", TORCH_BOX(&cube)); }
