// x * x * x, as the operator torch.ops.shipped_op.cube.
#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>

using torch::stable::Tensor;

// The compiler vectorises the loop for each CPU target.
static Tensor cube(const Tensor& input) {
  STD_TORCH_CHECK(input.scalar_type() == torch::headeronly::ScalarType::Float, "cube takes float32");
  const Tensor x = torch::stable::contiguous(input), result = torch::stable::empty_like(x);
  const float* from = x.const_data_ptr<float>();
  float* to = result.mutable_data_ptr<float>();
  for (int64_t i = 0, count = x.numel(); i < count; ++i) to[i] = from[i] * from[i] * from[i];
  return result;
}

STABLE_TORCH_LIBRARY(shipped_op, library) { library.def("cube(Tensor x) -> Tensor"); }
STABLE_TORCH_LIBRARY_IMPL(shipped_op, CPU, library) { library.impl("cube", TORCH_BOX(&cube)); }
