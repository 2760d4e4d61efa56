// Splits a call into rounds, so that two parameters over the same memory are never updated at once.
#pragma once

#include <stdlib.h>

#include "../abi.h"

namespace opbuild {

// Zeroed memory for one call. The libraries use no C++ runtime, so they load beside any libstdc++.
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

inline bool takes_part(const Row& row, const Call& call) {
  return row.numel > 0 && row.device == call.device;
}

// Calls run(first, last) over consecutive ranges of rows, until one returns an error.
template <class Run>
int for_each_round(const Call& call, Run run) {
  if (call.count == 1) return run(0, 1);
  struct Seen {
    void* weight;
    int64_t row;
  };
  int bits = 1;
  while ((int64_t{1} << bits) < 2 * call.count) ++bits;
  const Scratch<Seen> seen(int64_t{1} << bits);
  if (!seen) return kOutOfMemory;

  int64_t first = 0;
  for (int64_t i = 0; i < call.count; ++i) {
    const Row& row = call.rows[i];
    if (!takes_part(row, call)) continue;
    void* weight = row.format & kMaster ? row.arrays.copy : row.arrays.param;
    uint64_t slot = uint64_t(uintptr_t(weight)) * 0x9e3779b97f4a7c15u >> (64 - bits);
    while (seen[slot].weight && seen[slot].weight != weight) slot = (slot + 1) & ((uint64_t{1} << bits) - 1);
    if (seen[slot].weight && seen[slot].row >= first) {
      if (const int error = run(first, i)) return error;
      first = i;
    }
    seen[slot] = {weight, i};
  }
  return run(first, call.count);
}

}  // namespace opbuild
