// The limit of an Adam step: read four arrays and write three, with next to no arithmetic.
#include <omp.h>
#include <stdint.h>

typedef uint32_t Line __attribute__((vector_size(64), aligned(2)));

// Counts are multiples of 32 elements, which is one cache line of a 16-bit array.
template <int kWeightLines, int kMomentLines>
static void move(void* const* arrays, int64_t count, uint32_t zero, int ahead) {
  Line *p = (Line*)arrays[0], *g = (Line*)arrays[1], *m = (Line*)arrays[2], *v = (Line*)arrays[3];
#pragma omp for schedule(runtime) nowait
  for (int64_t i = 0; i < count / 32; ++i) {
    for (int64_t k = i * kWeightLines; k < (i + 1) * kWeightLines; ++k) {
      if (ahead) __builtin_prefetch(p + k + ahead), __builtin_prefetch(g + k + ahead);
      p[k] ^= g[k] & zero;
    }
    for (int64_t k = i * kMomentLines; k < (i + 1) * kMomentLines; ++k) {
      if (ahead) __builtin_prefetch(m + k + ahead), __builtin_prefetch(v + k + ahead);
      m[k] ^= zero;
      v[k] ^= zero;
    }
  }
}

extern "C" void move_bytes(void* const* arrays, const int64_t* counts, int tensors, int weight_size,
                           int moment_size, uint32_t zero, int lines_ahead, int dynamic) {
  // Taking turns evens out a long run. A fixed split keeps short work in the same core's cache.
  omp_set_schedule(dynamic ? omp_sched_dynamic : omp_sched_static, dynamic ? 4096 : 0);
  const auto run = weight_size == 4 ? move<2, 2> : moment_size == 4 ? move<1, 2> : move<1, 1>;
#pragma omp parallel
  for (int t = 0; t < tensors; ++t) run(arrays + 4 * t, counts[t], zero, lines_ahead);
}
