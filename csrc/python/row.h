// Fills one row from its tensors, if they are all ordinary and agree.
#pragma once

#include "offloaded.h"

namespace opbuild {

// The twin of Table.put in opbuild/optim/kernels/table.py, which owns the rules: this only ever takes what
// that would take as it is. tests/optim/kernels/test_twins.py holds the two together.
//
// `copy` is null, a 16-bit output, or with kMaster the weight that `param` is the master of.
inline bool fill(Row& row, uint32_t options, Object param, Object grad, Object exp_avg, Object exp_avg_sq,
                 Object copy, const Offloaded& offloaded = {}) {
  Tensor t[5];
  if (!read_row(t, {param, grad, exp_avg, exp_avg_sq, copy}, options, /*has_codes=*/false, offloaded))
    return false;
  for (int i = 0; i < (copy ? 5 : 4); ++i) {
    if (!(i == 0 ? t[0].dense() : t[i].laid_out_like(t[0]))) return false;
  }
  const Dtype weight = options & kMaster ? t[4].dtype : t[0].dtype, moments = t[2].dtype;
  if (t[3].dtype != moments || (moments != kFloat32 && moments != weight)) return false;
  if (copy && (t[0].dtype != kFloat32 || t[4].dtype == kFloat32)) return false;
  row.arrays = {t[0].data, t[1].data, t[2].data, t[3].data, copy ? t[4].data : nullptr};
  row.numel = t[0].numel;
  row.device = t[0].device;
  row.format =
      without_idle_noise(make_format(t[0].dtype, t[1].dtype, moments, copy ? t[4].dtype : kAbsent) | options);
  return true;
}

}  // namespace opbuild
