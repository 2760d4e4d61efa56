// Splits a list of tensors into rounds, so that two that share any memory are never written at once.
#pragma once

#include "scratch.h"

namespace opbuild {

constexpr int kOutOfMemory = -1;

// The memory of one item in a list.
struct Extent {
  uintptr_t begin, end;
  int64_t item;
};

// Orders extents by where they begin, and returns the array that holds the result. This merge sort runs at
// every step, where qsort's call for each comparison would show on small tensors.
inline const Extent* sorted(Extent* from, Extent* to, int64_t count) {
  for (int64_t width = 1; width < count; width *= 2) {
    for (int64_t start = 0; start < count; start += 2 * width) {
      const int64_t middle = start + width < count ? start + width : count;
      const int64_t end = middle + width < count ? middle + width : count;
      for (int64_t left = start, right = middle, k = start; k < end; ++k) {
        const bool takes_left = right == end || (left < middle && from[left].begin <= from[right].begin);
        to[k] = from[takes_left ? left++ : right++];
      }
    }
    Extent* const merged = to;
    to = from, from = merged;
  }
  return from;
}

// Calls run(first, last) over consecutive ranges of [0, count), until one returns an error. No range holds
// two items whose extent_of(i) overlap. An item with an empty extent goes with any other.
template <class ExtentOf, class Run>
int for_each_round(int64_t count, ExtentOf extent_of, Run run) {
  if (count == 1) return run(0, 1);
  const Scratch<Extent> extents(2 * count);
  // Extents that overlap, also through others, form a cluster. They are numbered from 1.
  const Scratch<int64_t> cluster_of(count), end_of_last_item(count + 1);
  if (!extents || !cluster_of || !end_of_last_item) return kOutOfMemory;
  int64_t used = 0, clusters = 0;
  for (int64_t i = 0; i < count; ++i) {
    extents[used] = extent_of(i);
    used += extents[used].begin < extents[used].end;
  }
  const Extent* in_order = sorted(&extents[0], &extents[count], used);
  for (uintptr_t k = 0, reach = 0; k < uintptr_t(used); ++k) {
    clusters += in_order[k].begin >= reach;
    cluster_of[in_order[k].item] = clusters;
    if (in_order[k].end > reach) reach = in_order[k].end;
  }

  int64_t first = 0;
  for (int64_t i = 0; clusters < used && i < count; ++i) {
    if (cluster_of[i] && end_of_last_item[cluster_of[i]] > first) {
      if (const int error = run(first, i)) return error;
      first = i;
    }
    end_of_last_item[cluster_of[i]] = i + 1;
  }
  return run(first, count);
}

}  // namespace opbuild
