// Splits a list of tensors into rounds, so that two over the same memory are never written at once.
#pragma once

#include "scratch.h"

namespace opbuild {

constexpr int kOutOfMemory = -1;

// Calls run(first, last) over consecutive ranges of [0, count), until one returns an error. No range holds
// two items with the same address_of(i). An item whose address is null goes with any other.
template <class AddressOf, class Run>
int for_each_round(int64_t count, AddressOf address_of, Run run) {
  if (count == 1) return run(0, 1);
  struct Seen {
    const void* address;
    int64_t item;
  };
  // A hash table with open addressing, at most half full.
  int bits = 1;
  while ((int64_t{1} << bits) < 2 * count) ++bits;
  const uint64_t size = uint64_t{1} << bits;
  const Scratch<Seen> seen(size);
  if (!seen) return kOutOfMemory;

  int64_t first = 0;
  for (int64_t i = 0; i < count; ++i) {
    const void* address = address_of(i);
    if (!address) continue;
    uint64_t slot = uintptr_t(address) * 0x9e3779b97f4a7c15u >> (64 - bits);
    while (seen[slot].address && seen[slot].address != address) slot = (slot + 1) & (size - 1);
    if (seen[slot].address && seen[slot].item >= first) {
      if (const int error = run(first, i)) return error;
      first = i;
    }
    seen[slot] = {address, i};
  }
  return run(first, count);
}

}  // namespace opbuild
