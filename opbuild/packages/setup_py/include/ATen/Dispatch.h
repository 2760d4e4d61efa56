// Lets the AT_DISPATCH macros take x.type(), as they did in earlier releases of torch.
#pragma once
#pragma GCC system_header  // or else -pedantic would warn of #include_next

#include_next <ATen/Dispatch.h>

#include <type_traits>

namespace at {
class DeprecatedTypeProperties;
}

namespace detail {

// The overload below needs a user-defined conversion, so any overload that the package adds itself wins over
// it.
struct OpbuildTensorType {
  template <class Type, class = std::enable_if_t<std::is_same_v<Type, at::DeprecatedTypeProperties>>>
  OpbuildTensorType(const Type& type) : scalar_type(type.scalarType()) {}

  at::ScalarType scalar_type;
};

inline at::ScalarType scalar_type(OpbuildTensorType type) { return type.scalar_type; }

}  // namespace detail
