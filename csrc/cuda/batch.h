// What the host and the device agree on: the list of kernels, and the one argument of each.
//
// Arguments are copied when a launch is queued, so a step needs no table on the device, no pinned memory
// and no wait.
#pragma once

#include "../adam/coefficients.h"

// The host code around NVRTC's images is given this by the build.
#ifndef OPBUILD_CUDA_MAJOR
#define OPBUILD_CUDA_MAJOR __CUDACC_VER_MAJOR__
#endif

// X(name, format) for each kernel that steps. Those for any format take what the others do not.
#ifdef OPBUILD_8BIT
#define OPBUILD_STEP_KERNELS(X)                                   \
  X(step_fp32_8bit, coded(kAllFloat32))                           \
  X(step_bf16_8bit, coded(kAllBFloat16))                          \
  X(step_bf16_8bit_stochastic, coded(kAllBFloat16) | kStochastic) \
  X(step_bf16_8bit_master, coded(kBFloat16Master))                \
  X(step_fp16_8bit, coded(kAllFloat16))                           \
  X(step_fp16_8bit_stochastic, coded(kAllFloat16) | kStochastic)  \
  X(step_any_8bit, kAnyCodedFormat)                               \
  X(step_any, kAnyFormat)
#else
#define OPBUILD_STEP_KERNELS(X)                                            \
  X(step_fp32, kAllFloat32)                                                \
  X(step_bf16, kAllBFloat16)                                               \
  X(step_bf16_stochastic, kAllBFloat16 | kStochastic)                      \
  X(step_bf16_wide_moments, kBFloat16WideMoments)                          \
  X(step_bf16_wide_moments_stochastic, kBFloat16WideMoments | kStochastic) \
  X(step_bf16_master, kBFloat16Master)                                     \
  X(step_fp16, kAllFloat16)                                                \
  X(step_fp16_stochastic, kAllFloat16 | kStochastic)                       \
  X(step_fp16_wide_moments, kFloat16WideMoments)                           \
  X(step_fp16_wide_moments_stochastic, kFloat16WideMoments | kStochastic)  \
  X(step_fp16_master, kFloat16Master)                                      \
  X(step_any, kAnyFormat)
#endif

// X(name, argument) for each of the other kernels.
#define OPBUILD_OTHER_KERNELS(X) X(sum_squares, Batch) X(finish_norm, NormTotals) X(advance_counts, Counts)

namespace opbuild {

constexpr int kWarp = 32;
constexpr int kThreads = 256;
constexpr int kTile = 4096;        // elements of one tensor that one block takes
constexpr int kWidestAccess = 16;  // bytes
constexpr int kSumBlocks = 8192;   // many waves on any GPU, so a thin last one costs little

// A pack is the neighbouring elements that one thread takes at once: one access to each array.
OPBUILD_INLINE constexpr int pack_size(uint32_t format) {
  const bool is_all_16_bit =
      param_dtype(format) != kFloat32 && grad_dtype(format) != kFloat32 && moment_dtype(format) != kFloat32;
  return is_all_16_bit && !is_for_any(format) ? 8 : 4;
}

// One tensor. Its body goes in packs, a whole warp at a time. Its head and its tail go element by element.
struct Slot {
  Arrays arrays;
  int64_t body;
  Schedule schedule;  // in a batch with `prepared`, only its `step` is set: the index there
  uint32_t first_tile;
  uint16_t tail;
  uint8_t head;
  bool shifted;  // in some array, the packs do not start where an access can
};

// Arguments may fill 4 KB, or 32 KB from CUDA 12.1 with driver 530. CUDA 12 also runs on driver 525.
constexpr int kSlots = OPBUILD_CUDA_MAJOR >= 13 ? 256 : 55;

// Tensors of one format and one parameter group.
struct Batch {
  Slot slots[kSlots];
  Rates rates;
  uint32_t format, count, tiles;
  // For a step. Either may be null.
  const float* scale_at;
  const Prepared* prepared;
  // For sum_squares.
  const float* loss_scale_at;
  double* sums;
  uint32_t sums_begun;  // how many hold a value from an earlier launch
};
static_assert(sizeof(Batch) <= (OPBUILD_CUDA_MAJOR >= 13 ? 32764 : 4096), "a batch must fit in a launch");

// A call's scale of the gradients, with the values that a GradScaler keeps on the GPU. See Call.
struct Scaling {
  const float *loss_scale_at, *overflow_at;
  float scale;
};

struct NormTotals {
  Scaling scaling;
  const double* sums;
  Norm* out;
  double limit;
  uint32_t count;
};

constexpr int kCounters = 480;

// Consecutive rows of one parameter group.
struct Counts {
  float* counters[kCounters];  // null for a row whose count is not on this GPU
  Prepared* prepared;          // of the first of these rows
  Group group;
  Scaling scaling;
  uint32_t count;
};
static_assert(sizeof(Counts) <= 4096, "the counts must fit in a launch");

}  // namespace opbuild
