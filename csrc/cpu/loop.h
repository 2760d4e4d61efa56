// The loop over the elements of one tensor, for any vector type and format.
#pragma once

#include "../adam/update.h"

namespace opbuild {

constexpr int kPrefetchBytes = 2048;

// Fetches `count` elements that lie `ahead` bytes past element `i`. The hardware's prefetcher stops at each
// page, and the arithmetic keeps a core from running far ahead itself.
OPBUILD_INLINE void prefetch(void* array, Dtype dtype, int64_t i, int count, int ahead = kPrefetchBytes) {
  constexpr int kLine = 64;
  const uintptr_t address = uintptr_t(array) + i * width_of(dtype) + ahead;
  __builtin_prefetch(reinterpret_cast<void*>(address));
  if (count * width_of(dtype) > kLine) __builtin_prefetch(reinterpret_cast<void*>(address + kLine));
}

OPBUILD_INLINE void prefetch_all(const Arrays& a, uint32_t format, int64_t i, int count, int ahead) {
  prefetch(a.param, param_dtype(format), i, count, ahead);
  prefetch(a.grad, grad_dtype(format), i, count, ahead);
  prefetch(a.exp_avg, moment_dtype(format), i, count, ahead);
  if (!is_coded(format)) prefetch(a.exp_avg_sq, moment_dtype(format), i, count, ahead);
  if (format & kMaster) prefetch(a.copy, copy_dtype(format), i, count, ahead);
}

// Steps as many whole vectors as fit between `i` and `end`, and returns where they end. `next` is null, or
// the tensor that this thread will step next. The other arguments come by value, so the compiler knows that
// no store changes them and keeps them in registers.
template <class V, uint32_t kFormat, bool kUndo>
__attribute__((noinline)) int64_t whole_vectors(const Arrays a, uint32_t format, const Rates r,
                                                const Schedule s, int64_t i, int64_t end,
                                                const Arrays* next = nullptr) {
  if (kFormat != kAnyFormat) format = kFormat;
  const int64_t lanes = V::lanes(), first = i, last = end - (end - i) % lanes;
  if constexpr (kUndo) {
    for (; i < last; i += lanes) undo<V>(a, format, r, s, i);
  } else if constexpr (V::kMaxLanes == 1) {
    for (; i < last; ++i) update<V>(a, format, r, s, i);
  } else if (first < last) {
    // What lies past the end may be another thread's, which would then have to win each line back.
    const int64_t reach = kPrefetchBytes / width_of(param_dtype(format));
    const int64_t last_prefetch = last - first > reach ? last - reach : first;
    // One vector's update is a chain of some 80 cycles, more than a core can look past. So a vector's weights
    // move only after the next one's moments, and by then its slow quotient is ready.
    typename V::F m, v, direction = V::splat(0);
    typename V::U noise, older_noise = V::word(0);
    for (; i < last; i += lanes) {
      update_moments<V>(a, format, r, s, i, m, v, noise);
      if (i > first) update_weights<V>(a, format, r, s, i - lanes, direction, older_noise);
      direction = direction_of<V>(m, v, s);
      older_noise = noise;
      if (__builtin_expect(i < last_prefetch, true)) {
        prefetch_all(a, format, i, lanes, kPrefetchBytes);
      } else if (next) {
        prefetch_all(*next, format, i - last_prefetch, lanes, 0);
      }
    }
    update_weights<V>(a, format, r, s, last - lanes, direction, older_noise);
  }
  return last;
}

}  // namespace opbuild
