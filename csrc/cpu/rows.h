// Takes the rows of a call through the threads, and each thread's piece through the loops for its format.
#pragma once

#include "../adam/schedules.h"
#include "../simd/pair.h"
#include "../simd/scalar.h"
#include "../simd/target.h"
#include "loop.h"
#include "sweep.h"

namespace opbuild {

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

using RunPiece = void(const Row&, const Rates&, const Schedule&, int64_t, int64_t, const Arrays*);

inline int run_rows(const Call& call, RunPiece* run) {
  Sweep sweep(call);
  if (!sweep) return kOutOfMemory;
  const float scale = call.scale_at ? call.scale * *call.scale_at : call.scale;
  return for_each_round(call, [&](int64_t first, int64_t last) {
    sweep.lay_out(first, last, [](const Row&) { return true; });
    sweep.run(Sweep::kAlignment, [&sweep, call, scale, run](int64_t from, int64_t to) {
      Schedules schedules(call);
      Rates rates{};
      int32_t group = -1;
      sweep.for_each_piece(from, to, [&](int64_t i, int64_t begin, int64_t end) {
        const Row& row = call.rows[i];
        if (row.group != group) rates = rates_of(call.groups[group = row.group], scale);
        const bool has_next = sweep.starts_before(i + 1, to);
        run(row, rates, schedules.of(i), begin, end, has_next ? &call.rows[i + 1].arrays : nullptr);
      });
    });
    return 0;
  });
}

}  // namespace opbuild
