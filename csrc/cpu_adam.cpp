// The cpu_adam library: the shared update in SIMD loops, spread over threads.
#include "adam/update.h"
#include "cpu/sweep.h"
#include "simd/scalar.h"
#include "simd/target.h"

namespace opbuild {
namespace {

// Arguments come by value, so the compiler knows that no store changes them and keeps them in registers.
template <class V, uint32_t kFormat, bool kUndo>
__attribute__((noinline)) int64_t whole_vectors(const Arrays a, uint32_t format, const Rates r,
                                                const Schedule s, int64_t i, int64_t end) {
  if (kFormat != kAnyFormat) format = kFormat;
  for (; i + V::lanes() <= end; i += V::lanes()) {
    if constexpr (kUndo) {
      undo<V>(a, format, r, s, i);
    } else {
      update<V>(a, format, r, s, i);
    }
  }
  return i;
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
  const float scale = call.scale_at ? *call.scale_at : call.scale;
  return for_each_round(call, [&](int64_t first, int64_t last) {
    sweep.lay_out(first, last, [](const Row&) { return true; });
    // Several blocks a thread for balance, but long ones where there is room, for the prefetcher's sake.
    int64_t block_size = 4096;
    while (block_size < 131072 && block_size * 16 * call.threads <= sweep.length()) block_size *= 2;
    sweep.run(block_size, [&](int64_t block) {
      Scheduler scheduler(call);
      sweep.for_each_piece(block, block_size, [&](int64_t i, int64_t begin, int64_t end) {
        const Row& row = call.rows[i];
        run(row, rates_of(call.groups[row.group], scale), scheduler.of(i), begin, end);
      });
    });
    return 0;
  });
}

// Element i always goes into sum i % 64, so the result does not depend on the width of a vector.
template <Dtype kDtype>
double sum_squares(void* grad, int64_t i, int64_t end) {
  constexpr int kSums = 64;
  float sums[kSums] = {};
  if (kSums % Simd::lanes() == 0) {
    for (; i + kSums <= end; i += kSums) {
#pragma GCC unroll 16
      for (int j = 0; j < kSums; j += Simd::lanes()) {
        const Simd::F g = load<Simd>(grad, kDtype, i + j);
        Simd::store(sums + j, Simd::add(Simd::load(sums + j), Simd::mul(g, g)));
      }
    }
  }
  for (; i < end; ++i) {
    const float g = load<Scalar>(grad, kDtype, i);
    sums[i % kSums] += Scalar::mul(g, g);
  }
  double total = 0;
  for (const float sum : sums) total += sum;
  return total;
}

}  // namespace
}  // namespace opbuild

using namespace opbuild;

OPBUILD_EXPORT void opbuild_bind_threads(const ThreadApi* api) { thread_api = *api; }

OPBUILD_EXPORT int opbuild_step(const Call* call) {
  return run_rows(*call, run_piece<false, kAllFloat32,                                    //
                                   make_format(kFloat32, kFloat32, kFloat32, kBFloat16),  //
                                   make_format(kBFloat16, kBFloat16, kFloat32),           //
                                   make_format(kBFloat16, kBFloat16, kBFloat16),          //
                                   make_format(kBFloat16, kBFloat16, kBFloat16) | kStochastic,
                                   make_format(kFloat16, kFloat16, kFloat32),  //
                                   make_format(kFloat16, kFloat16, kFloat16)>);
}

OPBUILD_EXPORT int opbuild_undo(const Call* call) { return run_rows(*call, run_piece<true, kAllFloat32>); }

OPBUILD_EXPORT int64_t opbuild_sum_slots() { return 1; }

OPBUILD_EXPORT int opbuild_sum_squares(const Call* call, int32_t bucket, double* sums) {
  // Blocks of a fixed size, added in order: the same bits at every thread count.
  constexpr int64_t kBlock = 32768;
  Sweep sweep(*call);
  if (!sweep) return kOutOfMemory;
  sweep.lay_out(0, call->count, [&](const Row& row) { return row.bucket == bucket; });
  const Scratch<double> partial(sweep.blocks(kBlock));
  if (!partial) return kOutOfMemory;
  sweep.run(kBlock, [&](int64_t block) {
    sweep.for_each_piece(block, kBlock, [&](int64_t i, int64_t begin, int64_t end) {
      const Dtype dtype = grad_dtype(call->rows[i].format);
      const auto sum = dtype == kFloat32    ? sum_squares<kFloat32>
                       : dtype == kBFloat16 ? sum_squares<kBFloat16>
                                            : sum_squares<kFloat16>;
      partial[block] += sum(call->rows[i].arrays.grad, begin, end);
    });
  });
  for (int64_t block = 0; block < sweep.blocks(kBlock); ++block) *sums += partial[block];
  return 0;
}
