// Fills the row of a parameter that has 8-bit moments, if it is contiguous and no sharding cuts its blocks.
#pragma once

#include "gathering.h"

namespace opbuild {

#ifdef OPBUILD_8BIT
constexpr bool kTakesCodes = true;
#else
constexpr bool kTakesCodes = false;
#endif

inline bool entry_is(const Gathering& g, Object state, Object key, long long expected) {
  const Object found = entry_of(g, state, key);
  int overflow;
  return found && type_of(found) == py.int_type &&
         py.PyLong_AsLongLongAndOverflow(found, &overflow) == expected;
}

// The twin of `local` in opbuild/optim/coded_state.py, which owns the rules.
inline void read_codes(const Gathering& g, Parameter& p) {
  constexpr int kVersion = 1;
  const bool is_usual = entry_is(g, p.state, py.code_version, kVersion) &&
                        entry_is(g, p.state, py.block_order, 0) && entry_is(g, p.state, py.block_cuts, 0);
  p.parts[kFirstMoment] = is_usual ? entry_of(g, p.state, py.moment_codes) : nullptr;
  p.parts[kSecondMoment] = entry_of(g, p.state, py.moment_scales);
}

inline bool are_codes_of(const Tensor& codes, const Tensor& weight) {
  if (codes.device != weight.device || codes.dl.ndim != weight.dl.ndim + 1) return false;
  for (int d = 0; d < weight.dl.ndim; ++d) {
    if (codes.dl.shape[d] != weight.dl.shape[d]) return false;
  }
  return codes.contiguous();
}

inline bool are_scales_of(const Tensor& scales, const Tensor& weight) {
  const DlTensor& dl = scales.dl;
  const bool by_rows = weight.dl.ndim > 0 && weight.numel / weight.dl.shape[0] % kCodeBlock == 0;
  const bool has_shape =
      dl.ndim == 2 + by_rows && dl.shape[dl.ndim - 1] == 2 && (!by_rows || dl.shape[0] == weight.dl.shape[0]);
  return scales.dtype == kFloat32 && scales.device == weight.device && has_shape && scales.contiguous() &&
         scales.numel == (weight.numel + kCodeBlock - 1) / kCodeBlock * 2;
}

// The twin of Table.put with codes. `weight` is null, or the parameter that `param` is the master of.
inline bool fill_coded(Row& row, uint32_t options, Object param, Object grad, Object codes, Object scales,
                       Object weight, const Offloaded& offloaded) {
  Tensor t[5];
  if (!read_row(t, {param, grad, codes, scales, weight}, options, /*has_codes=*/true, offloaded))
    return false;
  if (t[0].numel == 0 || !t[0].contiguous() || !t[1].laid_out_like(t[0])) return false;
  if (!are_codes_of(t[2], t[0]) || !are_scales_of(t[3], t[0])) return false;
  if (weight && (!t[4].laid_out_like(t[0]) || t[0].dtype != kFloat32 || t[4].dtype == kFloat32)) return false;
  row.arrays = {t[0].data, t[1].data, t[2].data, t[3].data, weight ? t[4].data : nullptr};
  row.numel = t[0].numel;
  row.device = t[0].device;
  row.format = without_idle_noise(make_format(t[0].dtype, t[1].dtype, kCodes, weight ? t[4].dtype : kAbsent) |
                                  options);
  return true;
}

}  // namespace opbuild
