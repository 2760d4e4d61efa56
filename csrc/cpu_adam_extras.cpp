// The gradient norm and the rollback of cpu_adam. They stand apart so that a second core can compile them.
#include "cpu/rows.h"

namespace opbuild {
namespace {

// Element i always goes into sum i % 64, so the result does not depend on the width of a vector.
template <Dtype kDtype>
double sum_squares(void* grad, float scale, int64_t i, int64_t end) {
  constexpr int kSums = 64;
  float sums[kSums] = {};
  if (kSums % Simd::lanes() == 0) {
    for (; i + kSums <= end; i += kSums) {
#pragma GCC unroll 16
      for (int j = 0; j < kSums; j += Simd::lanes()) {
        prefetch(grad, kDtype, i + j, Simd::lanes());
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

#ifndef OPBUILD_8BIT
OPBUILD_EXPORT int opbuild_undo(const Call* call) { return run_rows(*call, run_piece<true, kAllFloat32>); }
#endif

OPBUILD_EXPORT int64_t opbuild_sum_slots() { return 1; }

OPBUILD_EXPORT int opbuild_norm(const Call* call, int32_t bucket, double limit, double*, Norm* out) {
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
  double squares = 0;
  for (int64_t block = 0; block < sweep.blocks(kBlock); ++block) squares += partial[block];
  *out = norm_of(squares, limit, call->scale);
  return 0;
}
