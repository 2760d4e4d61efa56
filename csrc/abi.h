// The plain-C interface of both kernel libraries. opbuild/kernels/abi.py mirrors it field by field.
#pragma once

#include "adam/operands.h"
#include "common/aliasing.h"

namespace opbuild {

constexpr int32_t kCpu = -1;              // any other device is a CUDA ordinal
constexpr int64_t kWorthThreads = 12288;  // elements; one CPU thread finishes fewer before others have woken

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

// The hyper-parameters of one parameter group.
struct Group {
  double lr, beta1, beta2, eps, weight_decay;
  uint64_t seed;
  int32_t decoupled, bias_correction, maximize;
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
// Adds the squared gradients of one bucket to `sums`: opbuild_sum_slots() doubles on the call's device.
// They are scaled first, as the square of a gradient under a large loss scale would overflow.
OPBUILD_EXPORT int opbuild_sum_squares(const opbuild::Call* call, int32_t bucket, double* sums);
OPBUILD_EXPORT int64_t opbuild_sum_slots();
// The formats that have code of their own, ending with kAnyFormat.
OPBUILD_EXPORT const uint32_t* opbuild_formats();
