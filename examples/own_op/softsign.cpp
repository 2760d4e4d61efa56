// x / (1 + |x|), as the operator torch.ops.softsign.apply.
#include <ATen/core/Tensor.h>
#include <torch/library.h>

#include <cmath>

static at::Tensor apply(const at::Tensor& input) {
  TORCH_CHECK(input.is_cpu() && input.scalar_type() == at::kFloat, "softsign takes float32 on the CPU");
  at::Tensor output = input.clone(at::MemoryFormat::Contiguous);
  float* x = output.data_ptr<float>();
  for (int64_t i = 0, count = output.numel(); i < count; ++i) x[i] /= 1 + std::fabs(x[i]);
  return output;
}

TORCH_LIBRARY(softsign, m) { m.def("apply", apply); }
