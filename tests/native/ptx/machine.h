// Runs a translated kernel. It checks each access for alignment and bounds, and each shuffle for its whole
// warp. A GPU promises no order, so blocks and warps run backwards, and lanes in a new order each time.
#pragma once

#include <stdio.h>

#include <algorithm>
#include <vector>

#include "program.h"

namespace machine {

// As CUDA's runtime and its driver number them.
enum Fault { kNone = 0, kIllegalAddress = 700, kIllegalInstruction = 715, kMisalignedAddress = 716 };

struct Region {
  u64 start, end;
  bool is_writable;
};

inline std::vector<Region> regions;
inline Region argument_region;
inline s64 wide_bytes;  // moved by accesses of 8 bytes or more

inline u64 check(u64 address, int bytes, Access access) {
  const auto allows = [&](const Region& region) {
    return region.start <= address && address + bytes <= region.end &&
           (region.is_writable || access != kWrite);
  };
  if (address & (bytes - 1)) throw kMisalignedAddress;
  if (access == kArgument) return allows(argument_region) ? address : throw kIllegalAddress;
  const auto found = std::find_if(regions.begin(), regions.end(), allows);
  if (found == regions.end()) throw kIllegalAddress;
  if (found - regions.begin() > 8) std::rotate(regions.begin(), found, found + 1);  // it will be wanted again
  if (bytes >= 8) wide_bytes += bytes;
  return address;
}

constexpr int kLanes = 32;

inline void exchange(Lane* warp) {
  for (int n = 0; n < kLanes; ++n) {
    const auto& offer = warp[n].offer;
    if (offer.members != ~0u) throw kIllegalInstruction;
    const int segment = offer.limits >> 8 & 31, limit = (n & segment) | (offer.limits & 31 & ~segment);
    const int source = offer.mode == kUp ? n - int(offer.distance % 32) : n ^ offer.distance % 32;
    warp[n].is_in_range = offer.mode == kUp ? source >= limit : source <= limit;
    warp[n].received = warp[warp[n].is_in_range ? source : n].offer.value;
  }
}

inline void run_warp(const Kernel& kernel, Lane* warp, Register* registers) {
  static unsigned turn;
  for (;; exchange(warp)) {
    const unsigned stride = 2 * ++turn + 1;  // odd, so it visits every lane
    for (unsigned k = 0; k < kLanes; ++k) {
      const unsigned n = (turn + k * stride) % kLanes;
      warp[n].stopped_at = kernel.resume(warp[n], registers + n * kernel.registers);
    }
    for (int n = 1; n < kLanes; ++n) {
      if (warp[n].stopped_at != warp[0].stopped_at) throw kIllegalInstruction;
    }
    if (!warp[0].stopped_at) return;
  }
}

// `threads` is a multiple of 32. The kernel may touch only `allowed`.
inline Fault run(const Kernel& kernel, u32 blocks, u32 threads, const void* argument,
                 std::vector<Region> allowed) {
  regions = std::move(allowed);
  argument_region = {u64(argument), u64(argument) + kernel.argument_size, false};
  std::vector<Register> registers(kLanes * kernel.registers, Register{0xdeadbeefdeadbeef});
  try {
    for (u32 block = blocks; block-- > 0;) {
      for (u32 first = threads; first > 0;) {
        first -= kLanes;
        Lane warp[kLanes];
        for (u32 n = 0; n < kLanes; ++n) warp[n] = {argument, first + n, block, blocks, check};
        run_warp(kernel, warp, registers.data());
      }
    }
  } catch (const Fault fault) {
    fprintf(stderr, "fault %d in %s\n", fault, kernel.name);
    return fault;
  }
  return kNone;
}

}  // namespace machine
