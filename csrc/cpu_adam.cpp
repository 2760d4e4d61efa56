// cpu_adam, or with OPBUILD_8BIT cpu_adam_8bit: the shared update in SIMD loops, spread over threads.
#include "cpu/blocks.h"
#include "cpu/rows.h"

namespace opbuild {
namespace {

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
#endif

OPBUILD_EXPORT const uint32_t* opbuild_formats() {
  static const uint32_t formats[] = {COMMON_FORMATS, kAnyFormat};
  return formats;
}
