// cpu_adam, or with OPBUILD_8BIT cpu_adam_8bit: the shared update in SIMD loops, spread over threads.
#include "adam/coefficients.h"
#include "cpu/blocks.h"
#include "cpu/loop.h"
#include "cpu/sweep.h"
#include "simd/pair.h"
#include "simd/scalar.h"
#include "simd/target.h"

namespace opbuild {
namespace {

// Steps the whole vectors of a row that has this format, with the vector type that is fastest for it.
template <uint32_t kFormat, bool kUndo>
int64_t common_format(const Row& row, const Rates& r, const Schedule& s, int64_t begin, int64_t end,
                      const Arrays* next) {
#ifndef __SVE__  // its vectors have no fixed size, and cannot be members of a pair
  if constexpr (rounding_of(kFormat).inputs_are_bf16) {
    return whole_vectors<EvenAndOdd<Simd>, kFormat, kUndo>(row.arrays, kFormat, r, s, begin, end, next);
  } else if constexpr (!kUndo) {
    return whole_vectors<Pair<Simd>, kFormat, kUndo>(row.arrays, kFormat, r, s, begin, end, next);
  } else
#endif
    return whole_vectors<Simd, kFormat, kUndo>(row.arrays, kFormat, r, s, begin, end, next);
}

// Each loop takes what the wider one before it has left.
template <bool kUndo, uint32_t... kCommon>
void run_piece(const Row& row, const Rates& r, const Schedule& s, int64_t begin, int64_t end,
               const Arrays* next) {
  ((begin = row.format == kCommon ? common_format<kCommon, kUndo>(row, r, s, begin, end, next) : begin), ...);
  if (end - begin >= Simd::lanes())
    begin = whole_vectors<Simd, kAnyFormat, kUndo>(row.arrays, row.format, r, s, begin, end);
  if (begin < end) whole_vectors<Scalar, kAnyFormat, kUndo>(row.arrays, row.format, r, s, begin, end);
}

// The fastest loop for a format with 8-bit moments.
template <uint32_t kFormat>
WholeBlocks* loop_for() {
#ifdef __SVE__
  return kCodeBlock % Simd::lanes() ? whole_blocks<Scalar, kAnyCodedFormat> : whole_blocks<Simd, kFormat>;
#else
  if constexpr (rounding_of(kFormat).inputs_are_bf16) {
    return whole_blocks<EvenAndOdd<Simd>, kFormat>;
  } else {
    return whole_blocks<Pair<Simd>, kFormat>;
  }
#endif
}

template <uint32_t... kCommon>
void run_coded_piece(const Row& row, const Rates& r, const Schedule& s, int64_t begin, int64_t end,
                     const Arrays* next) {
  static_assert(Sweep::kAlignment % kCodeBlock == 0, "no two threads share a block");
  if (!is_coded(row.format)) return run_piece<false>(row, r, s, begin, end, next);  // a small tensor
  WholeBlocks* loop = loop_for<kAnyCodedFormat>();
  ((loop = row.format == kCommon ? loop_for<kCommon>() : loop), ...);
  const int64_t last = end - end % kCodeBlock;
  if (begin < last) loop(row.arrays, row.format, r, s, begin, last);
  if (last < end) partial_block(loop, row.arrays, row.format, r, s, last, end - last);
}

using RunPiece = void(const Row&, const Rates&, const Schedule&, int64_t, int64_t, const Arrays*);

int run_rows(const Call& call, RunPiece* run) {
  Sweep sweep(call);
  if (!sweep) return kOutOfMemory;
  const float scale = call.scale_at ? call.scale * *call.scale_at : call.scale;
  return for_each_round(call, [&](int64_t first, int64_t last) {
    sweep.lay_out(first, last, [](const Row&) { return true; });
    sweep.run(Sweep::kAlignment, [&sweep, call, scale, run](int64_t from, int64_t to) {
      Scheduler scheduler(call);
      Rates rates{};
      int32_t group = -1;
      sweep.for_each_piece(from, to, [&](int64_t i, int64_t begin, int64_t end) {
        const Row& row = call.rows[i];
        if (row.group != group) rates = rates_of(call.groups[group = row.group], scale);
        const bool has_next = sweep.starts_before(i + 1, to);
        run(row, rates, scheduler.of(i), begin, end, has_next ? &call.rows[i + 1].arrays : nullptr);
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

OPBUILD_EXPORT const Import* opbuild_thread_imports() {
#define IMPORT(Result, name, ...) {#name, &thread_api.name},
  static const Import imports[] = {OPBUILD_THREAD_FUNCTIONS(IMPORT){}};
  return imports;
}

#define EITHER_ROUNDING(format) format, format | kStochastic

#ifdef OPBUILD_8BIT
#define COMMON_FORMATS                                                                           \
  coded(kAllFloat32), EITHER_ROUNDING(coded(kAllBFloat16)), EITHER_ROUNDING(coded(kAllFloat16)), \
      coded(kBFloat16Master)

OPBUILD_EXPORT int opbuild_step(const Call* call) { return run_rows(*call, run_coded_piece<COMMON_FORMATS>); }
#else
#define COMMON_FORMATS                                                             \
  kAllFloat32, EITHER_ROUNDING(kAllBFloat16), EITHER_ROUNDING(kAllFloat16),        \
      EITHER_ROUNDING(kBFloat16WideMoments), EITHER_ROUNDING(kFloat16WideMoments), \
      make_format(kFloat32, kFloat32, kFloat32, kBFloat16), kBFloat16Master

OPBUILD_EXPORT int opbuild_step(const Call* call) {
  return run_rows(*call, run_piece<false, COMMON_FORMATS>);
}

OPBUILD_EXPORT int opbuild_undo(const Call* call) { return run_rows(*call, run_piece<true, kAllFloat32>); }
#endif

OPBUILD_EXPORT const uint32_t* opbuild_formats() {
  static const uint32_t formats[] = {COMMON_FORMATS, kAnyFormat};
  return formats;
}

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
