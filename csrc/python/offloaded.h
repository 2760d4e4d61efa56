// Tells which CPU tensors a GPU can step in place, because they lie in memory that is registered with CUDA.
#pragma once

#include "tensors.h"

namespace opbuild {

struct AddressRange {
  uintptr_t begin, end;
};

// The registered memory of one optimizer, for a group with offload=True. Any other group has null `ranges`.
struct Offloaded {
  const AddressRange* ranges;
  int64_t count;

  bool holds(const Tensor& t) const {
    const uintptr_t begin = uintptr_t(t.data), end = begin + t.numel * width_of(t.dtype);
    for (int64_t k = 0; k < count; ++k) {
      if (ranges[k].begin <= begin && end <= ranges[k].end) return true;
    }
    return t.numel == 0;
  }
};

// Reads the tensors of one row, in the order of Arrays. The copy may be null. An offloaded state tensor is
// then labelled with the weight's device. False if Python must judge the row, or move its state to the host.
inline bool read_row(Tensor (&t)[5], const Object (&objects)[5], uint32_t options, bool has_codes,
                     const Offloaded& offloaded) {
  for (int i = 0; i < (objects[4] ? 5 : 4); ++i) {
    if (!t[i].read(objects[i], /*as_codes=*/has_codes && i == 2)) return false;
    for (int j = 0; j < i; ++j) {
      if (t[i].overlaps(t[j])) return false;
    }
  }
  const int32_t device = t[options & kMaster ? 4 : 0].device;
  if (!offloaded.ranges || device == kCpu) return true;
  const auto take = [&](Tensor& state) {
    if (state.device != kCpu || !offloaded.holds(state)) return false;
    state.device = device;
    return true;
  };
  return take(t[2]) && take(t[3]) && (!(options & kMaster) || take(t[0]));
}

}  // namespace opbuild
