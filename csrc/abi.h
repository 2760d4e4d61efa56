// The plain-C interface of both kernel libraries. opbuild/optim/kernels/abi.py mirrors it field by field.
#pragma once

#include "adam/coefficients.h"
#include "common/aliasing.h"

namespace opbuild {

constexpr int32_t kCpu = -1;              // any other device is a CUDA ordinal
constexpr int64_t kWorthThreads = 12288;  // elements; one CPU thread finishes fewer before others have woken
constexpr int64_t kCountOnDevice = -1;  // as a row's step: its counter lies on its GPU, and is advanced there

// One parameter's part in a step.
struct Row {
  Arrays arrays;
  void* counter;  // null, the Python dict whose "step" is an int, or the float in a step tensor
  int64_t numel;  // 0 leaves the row out
  int64_t step;
  uint32_t format;
  int32_t group;
  int32_t device;
  int32_t bucket;  // rows whose squared gradients are summed together
};

// A call covers those of its rows that are on `device`.
struct Call {
  const Row* rows;
  const Group* groups;
  const float* scale_at;  // when set, a further factor of the gradient scale is read from here, on `device`
  void* stream;
  const void* session;  // from opbuild_open_device, in a library that has that function
  bool* queued;         // one for each row, or null. A GPU step that fails midway tells here how far it got.
  int64_t count;
  float scale;
  int32_t device;
  int32_t threads;
  // These three lie on a GPU. They need every row of a step to have kCountOnDevice, as does a group's lr_at.
  const float* loss_scale_at;  // if set, it divides `scale`
  const float* overflow_at;    // if set and not 0, the step changes nothing
  Prepared* prepared;          // room for one for each row
};

inline bool takes_part(const Row& row, const Call& call) {
  return row.numel > 0 && row.device == call.device;
}

// Calls run(first, last) over ranges of the call's rows in which no two share any weight.
template <class Run>
int for_each_round(const Call& call, Run run) {
  const auto weights_of = [&](int64_t i) -> Extent {
    const Row& row = call.rows[i];
    if (!takes_part(row, call)) return {};
    const bool has_master = row.format & kMaster;
    const uintptr_t begin = uintptr_t(has_master ? row.arrays.copy : row.arrays.param);
    return {begin,
            begin + row.numel * width_of(has_master ? copy_dtype(row.format) : param_dtype(row.format)), i};
  };
  return for_each_round(call.count, weights_of, run);
}

}  // namespace opbuild

// Both return 0, kOutOfMemory or one of CUDA's error codes.
OPBUILD_EXPORT int opbuild_step(const opbuild::Call* call);
// Works out the norm of one bucket's gradients, and the factor that clips them to `limit`. The gradients are
// scaled first, as a square under a large loss scale would overflow. `scratch` has room for
// opbuild_sum_slots() doubles. It and `out` lie on the call's device.
OPBUILD_EXPORT int opbuild_norm(const opbuild::Call* call, int32_t bucket, double limit, double* scratch,
                                opbuild::Norm* out);
OPBUILD_EXPORT int64_t opbuild_sum_slots();
// The formats that have code of their own, ending with kAnyFormat.
OPBUILD_EXPORT const uint32_t* opbuild_formats();
