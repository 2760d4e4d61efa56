// Each line compiles with fewer of torch's headers too, if single ones are cut from a set, and then
// means another thing.
#include <torch/extension.h>

#define JOIN(a, b) a##b

struct Anything {
  template <class T>
  Anything(const T&) {}
};

// torch's own overloads fit better: one is found through its argument's namespace, and one has a pasted name.
static int logcumsumexp(Anything, int64_t) { return -1; }
static int bitwise_not(Anything) { return -1; }
template <class T>
static int operator%(const T&, Anything) {
  return -1;
}

template <class T>
static bool is_tensor(const T&) {
  return std::is_same_v<T, at::Tensor>;
}

PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) {
  m.def("overloads", [](at::Tensor x) {
    return std::vector<bool>{is_tensor(logcumsumexp(x, 0)), is_tensor(JOIN(bitwise, _not)(x.to(at::kInt))),
                             is_tensor(x % 2)};
  });
  m.def("factory", [](at::Tensor x) { return torch::zeros_like(x, torch::requires_grad()); });
  m.def("absolute", [] { return abs(-1.5); });  // <stdlib.h> of C++ has that for a double
  // With the class TensorIndex only announced, these take the overloads for a list of tensors.
  m.def("indexed", [](at::Tensor x, at::Tensor i) {
    x.index_put_({i}, torch::full({1, 2}, 7, torch::kInt));
    x.index({i}).add_(100);
    return x;
  });
  // No header of these casters is named, and without one a call fails only at run time.
  m.def("casters", [](std::optional<std::map<int, c10::complex<double>>> numbers, at::IntArrayRef sizes,
                      at::Device on) { return std::make_tuple(numbers, sizes.size(), on); });
}
