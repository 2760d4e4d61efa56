// Finds a thread block's share of a tensor, and stages a thread's part of each array.
#pragma once

#include "chunk.cuh"

namespace opbuild {

OPBUILD_DEVICE const Slot& slot_of(const Batch& batch, uint32_t tile) {
  uint32_t low = 0, high = batch.count;
  while (high - low > 1) {
    const uint32_t middle = (low + high) / 2;
    if (batch.slots[middle].first_tile <= tile) {
      low = middle;
    } else {
      high = middle;
    }
  }
  return batch.slots[low];
}

// One block's share of a tensor: `size` elements of the body from `begin`. A tensor's first tile also has
// the edges, which are the elements of its head and its tail.
struct Tile {
  int64_t begin;
  int size, edges;
};

OPBUILD_DEVICE Tile tile_of(const Slot& slot, uint32_t tile) {
  const int64_t before = int64_t(tile - slot.first_tile) * kTile;
  const int size = int(slot.body - before < kTile ? slot.body - before : kTile);
  return {slot.head + before, size, before == 0 ? slot.head + slot.tail : 0};
}

OPBUILD_DEVICE int64_t edge_element(const Slot& slot, int edge) {
  return edge < slot.head ? edge : slot.body + edge;
}

// One array's part of a pack, on its way through the registers.
struct Staged {
  Span span;
  Chunk chunk;

  OPBUILD_DEVICE Staged(void* array, Dtype dtype, int64_t i, int count)
      : span{static_cast<char*>(element(array, dtype, i)), count * width_of(dtype)}, chunk{} {}

  OPBUILD_DEVICE void start_read() { chunk = read(span.first_chunk(), span.bytes); }
  OPBUILD_DEVICE void finish_read() {
    if (span.shift()) chunk = finish_shifted_read(span, chunk);
  }
  OPBUILD_DEVICE void write_back(bool may_be_shifted) const {
    if (may_be_shifted && span.shift()) return write_shifted(span, chunk);
    write(span.start, span.bytes, chunk);
  }
};

}  // namespace opbuild
