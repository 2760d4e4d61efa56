// The cpu_adam library: the shared update in SIMD loops, spread over threads.
#include "adam/coefficients.h"
#include "adam/update.h"
#include "cpu/sweep.h"
#include "simd/scalar.h"
#include "simd/target.h"

namespace opbuild {
namespace {

constexpr int kPrefetchBytes = 2048;

// The hardware's prefetcher stops at each page, and the arithmetic keeps a core from running far ahead
// itself.
OPBUILD_INLINE void prefetch(void* array, Dtype dtype, int64_t i) {
  __builtin_prefetch(reinterpret_cast<void*>(uintptr_t(element(array, dtype, i)) + kPrefetchBytes));
}

// Arguments come by value, so the compiler knows that no store changes them and keeps them in registers.
template <class V, uint32_t kFormat, bool kUndo>
__attribute__((noinline)) int64_t whole_vectors(const Arrays a, uint32_t format, const Rates r,
                                                const Schedule s, int64_t i, int64_t end) {
  if (kFormat != kAnyFormat) format = kFormat;
  const int64_t lanes = V::lanes(), first = i, last = end - (end - i) % lanes;
  if constexpr (kUndo) {
    for (; i < last; i += lanes) undo<V>(a, format, r, s, i);
  } else if constexpr (V::kMaxLanes == 1) {
    for (; i < last; ++i) update<V>(a, format, r, s, i);
  } else if (first < last) {
    // One vector's update is a chain of some 80 cycles, more than a core can look past. Here each stage works
    // on a different vector, so that its inputs are ready when it is issued.
    typename V::F m = V::splat(1), v = m, direction = m;
    typename V::U noise = V::word(0), older_noise = noise;
    for (; i < last + 2 * lanes; i += lanes) {
      if (i >= first + 2 * lanes) update_weights<V>(a, format, r, s, i - 2 * lanes, direction, older_noise);
      direction = direction_of<V>(m, v, s);
      older_noise = noise;
      if (i < last) update_moments<V>(a, format, r, s, i, m, v, noise);
      // What lies past the end may be another thread's, which would then have to win each line back.
      if ((last - i) * width_of(param_dtype(format)) <= kPrefetchBytes) continue;
      prefetch(a.param, param_dtype(format), i);
      prefetch(a.grad, grad_dtype(format), i);
      prefetch(a.exp_avg, moment_dtype(format), i);
      prefetch(a.exp_avg_sq, moment_dtype(format), i);
      if (format & kMaster) prefetch(a.copy, copy_dtype(format), i);
    }
  }
  return last;
}

template <uint32_t kFormat>
struct Fixed {
  static constexpr uint32_t value = kFormat;
};

// Calls visit(Fixed<format>{}) if `format` is among kCommon, and else visit(Fixed<kAnyFormat>{}).
template <uint32_t... kCommon, class Visit>
void with_one_of(uint32_t format, Visit visit) {
  const bool is_common = ((format == kCommon && (visit(Fixed<kCommon>{}), true)) || ...);
  if (!is_common) visit(Fixed<kAnyFormat>{});
}

template <bool kUndo, uint32_t... kCommon>
void run_piece(const Row& row, const Rates& r, const Schedule& s, int64_t begin, int64_t end) {
  with_one_of<kCommon...>(row.format, [&](auto fixed) {
    begin = whole_vectors<Simd, fixed.value, kUndo>(row.arrays, row.format, r, s, begin, end);
  });
  if (begin < end) whole_vectors<Scalar, kAnyFormat, kUndo>(row.arrays, row.format, r, s, begin, end);
}

using RunPiece = void(const Row&, const Rates&, const Schedule&, int64_t, int64_t);

int run_rows(const Call& call, RunPiece* run) {
  Sweep sweep(call);
  if (!sweep) return kOutOfMemory;
  const float scale = call.scale_at ? call.scale * *call.scale_at : call.scale;
  return for_each_round(call, [&](int64_t first, int64_t last) {
    sweep.lay_out(first, last, [](const Row&) { return true; });
    sweep.run(Sweep::kAlignment, [&sweep, call, scale, run](int64_t from, int64_t to) {
      Scheduler scheduler(call);
      sweep.for_each_piece(from, to, [&](int64_t i, int64_t begin, int64_t end) {
        const Row& row = call.rows[i];
        run(row, rates_of(call.groups[row.group], scale), scheduler.of(i), begin, end);
      });
    });
    return 0;
  });
}

// Element i always goes into sum i % 64, so the result does not depend on the width of a vector.
template <Dtype kDtype>
double sum_squares(void* grad, float scale, int64_t i, int64_t end) {
  constexpr int kSums = 64;
  float sums[kSums] = {};
  if (kSums % Simd::lanes() == 0) {
    for (; i + kSums <= end; i += kSums) {
#pragma GCC unroll 16
      for (int j = 0; j < kSums; j += Simd::lanes()) {
        prefetch(grad, kDtype, i + j);
        const Simd::F g = times<Simd>(load<Simd>(grad, kDtype, i + j), scale);
        Simd::store(sums + j, Simd::add(Simd::load(sums + j), Simd::mul(g, g)));
      }
    }
  }
  for (; i < end; ++i) {
    const float g = times<Scalar>(load<Scalar>(grad, kDtype, i), scale);
    sums[i % kSums] += Scalar::mul(g, g);
  }
  double total = 0;
  for (const float sum : sums) total += sum;
  return total;
}

}  // namespace
}  // namespace opbuild

using namespace opbuild;

OPBUILD_EXPORT const Import* opbuild_thread_imports() {
#define IMPORT(Result, name, ...) {#name, &thread_api.name},
  static const Import imports[] = {OPBUILD_THREAD_FUNCTIONS(IMPORT){}};
  return imports;
}

#define COMMON_FORMATS                                                                      \
  kAllFloat32, kAllBFloat16, kAllBFloat16 | kStochastic, kAllFloat16, kBFloat16WideMoments, \
      kFloat16WideMoments, make_format(kFloat32, kFloat32, kFloat32, kBFloat16), kBFloat16Master

OPBUILD_EXPORT const uint32_t* opbuild_formats() {
  static const uint32_t formats[] = {COMMON_FORMATS, kAnyFormat};
  return formats;
}

OPBUILD_EXPORT int opbuild_step(const Call* call) {
  return run_rows(*call, run_piece<false, COMMON_FORMATS>);
}

OPBUILD_EXPORT int opbuild_undo(const Call* call) { return run_rows(*call, run_piece<true, kAllFloat32>); }

OPBUILD_EXPORT int64_t opbuild_sum_slots() { return 1; }

OPBUILD_EXPORT int opbuild_sum_squares(const Call* call, int32_t bucket, double* sums) {
  // Blocks of a fixed size, added in order: the same bits at every thread count.
  constexpr int64_t kBlock = Sweep::kBlock / 4;
  Sweep sweep(*call);
  if (!sweep) return kOutOfMemory;
  sweep.lay_out(0, call->count, [&](const Row& row) { return row.bucket == bucket; });
  const Scratch<double> partial(sweep.blocks(kBlock));
  if (!partial) return kOutOfMemory;
  sweep.run(kBlock, [&](int64_t from, int64_t to) {
    for (; from < to && from < sweep.length(); from += kBlock) {
      sweep.for_each_piece(from, from + kBlock, [&](int64_t i, int64_t begin, int64_t end) {
        const Dtype dtype = grad_dtype(call->rows[i].format);
        const auto sum = dtype == kFloat32    ? sum_squares<kFloat32>
                         : dtype == kBFloat16 ? sum_squares<kBFloat16>
                                              : sum_squares<kFloat16>;
        partial[from / kBlock] += sum(call->rows[i].arrays.grad, call->scale, begin, end);
      });
    }
  });
  for (int64_t block = 0; block < sweep.blocks(kBlock); ++block) *sums += partial[block];
  return 0;
}
