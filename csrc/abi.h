// The plain-C interface of both kernel libraries. opbuild/kernels/abi.py mirrors it field by field.
#pragma once

#include <stdint.h>

#define OPBUILD_EXPORT extern "C" __attribute__((visibility("default")))

#ifdef __CUDACC__
#define OPBUILD_INLINE __host__ __device__ __forceinline__
#else
#define OPBUILD_INLINE inline __attribute__((always_inline))
#endif

namespace opbuild {

enum Dtype : uint32_t { kFloat32, kBFloat16, kFloat16, kAbsent };

// A format packs four dtypes, two bits each, and these options into one word that a switch can dispatch on.
enum : uint32_t {
  kStochastic = 1u << 8,  // round bf16 parameters and moments at random
  kMaster = 1u << 9,      // `param` is the fp32 master of the 16-bit parameter in `copy`
};

OPBUILD_INLINE constexpr uint32_t make_format(Dtype param, Dtype grad, Dtype moments, Dtype copy = kAbsent) {
  return param | grad << 2 | moments << 4 | copy << 6;
}
OPBUILD_INLINE constexpr Dtype param_dtype(uint32_t format) { return Dtype(format & 3); }
OPBUILD_INLINE constexpr Dtype grad_dtype(uint32_t format) { return Dtype(format >> 2 & 3); }
OPBUILD_INLINE constexpr Dtype moment_dtype(uint32_t format) { return Dtype(format >> 4 & 3); }
OPBUILD_INLINE constexpr Dtype copy_dtype(uint32_t format) { return Dtype(format >> 6 & 3); }
OPBUILD_INLINE constexpr int width_of(Dtype dtype) { return dtype == kFloat32 ? 4 : 2; }

constexpr uint32_t kAllFloat32 = make_format(kFloat32, kFloat32, kFloat32);
constexpr uint32_t kAllBFloat16 = make_format(kBFloat16, kBFloat16, kBFloat16);

constexpr int32_t kCpu = -1;  // any other device is a CUDA ordinal
constexpr int kOutOfMemory = -1;
constexpr int64_t kWorthThreads = 12288;  // elements; one CPU thread finishes fewer before others have woken

// The arrays of one parameter. All are dense and in the same element order.
struct Arrays {
  void *param, *grad, *exp_avg, *exp_avg_sq, *copy;
};

struct Row {
  Arrays arrays;
  void* state;    // the Python dict that holds this parameter's counter, or null
  int64_t numel;  // 0 leaves the row out
  int64_t step;
  uint32_t format;
  int32_t group;
  int32_t device;
  int32_t bucket;  // rows whose squared gradients are summed together
};

struct Group {
  double lr, beta1, beta2, eps, weight_decay;
  uint64_t seed;
  int32_t decoupled, bias_correction;
};

// A call covers those of its rows that are on `device`.
struct Call {
  const Row* rows;
  const Group* groups;
  const float* scale_at;  // when set, the gradient scale is read from here, on `device`
  void* stream;
  int64_t count;
  float scale;
  int32_t device;
  int32_t threads;
};

}  // namespace opbuild

// Both return 0, kOutOfMemory or a cudaError_t.
OPBUILD_EXPORT int opbuild_step(const opbuild::Call* call);
// Adds the squared gradients of one bucket to `sums`: opbuild_sum_slots() doubles on the call's device.
// They are scaled first, as the square of a gradient under a large loss scale would overflow.
OPBUILD_EXPORT int opbuild_sum_squares(const opbuild::Call* call, int32_t bucket, double* sums);
OPBUILD_EXPORT int64_t opbuild_sum_slots();
