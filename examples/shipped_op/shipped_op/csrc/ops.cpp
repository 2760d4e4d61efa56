#include <ATen/core/Tensor.h>
#include <torch/library.h>

// The compiler vectorises the loop for each CPU target.
at::Tensor cube(const at::Tensor& x) {
  TORCH_CHECK(x.is_cpu() && x.scalar_type() == at::kFloat, "cube takes a float32 CPU tensor");
  at::Tensor result = x.clone(at::MemoryFormat::Contiguous);
  float* values = result.data_ptr<float>();
  for (int64_t i = 0, count = result.numel(); i < count; ++i) values[i] *= values[i] * values[i];
  return result;
}

TORCH_LIBRARY(shipped_op, library) { library.def("cube", cube); }
