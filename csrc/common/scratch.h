// Zeroed memory for one call. The libraries use no C++ runtime, so they load beside any libstdc++.
#pragma once

#include <stdlib.h>

#include "basics.h"

namespace opbuild {

// Converts to false if there was no memory.
template <class T>
class Scratch {
 public:
  explicit Scratch(int64_t count)
      : items_(count <= kFew ? few_ : static_cast<T*>(calloc(size_t(count), sizeof(T)))) {}
  Scratch(const Scratch&) = delete;
  ~Scratch() {
    if (items_ != few_) free(items_);
  }
  explicit operator bool() const { return items_ != nullptr; }
  T& operator[](int64_t i) const { return items_[i]; }

 private:
  static constexpr int64_t kFew = 4;
  T few_[kFew] = {};
  T* items_;
};

}  // namespace opbuild
