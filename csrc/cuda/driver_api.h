// What the library uses of the CUDA driver. opbuild/optim/kernels/c_interface.py fills it in on first use.
#pragma once

#include "../common/imports.h"

// The driver's own tags, so that a test can compare these prototypes with cuda.h.
struct CUctx_st;
struct CUmod_st;
struct CUfunc_st;
struct CUstream_st;

// Each returns a CUresult. cuda.h gives the names with _v2 to those who write them without.
#define OPBUILD_DRIVER_FUNCTIONS(X)                                                                   \
  X(int, cuInit, unsigned flags)                                                                      \
  X(int, cuDeviceGet, int* device, int ordinal)                                                       \
  X(int, cuDevicePrimaryCtxRetain, CUctx_st** context, int device)                                    \
  X(int, cuDevicePrimaryCtxRelease_v2, int device)                                                    \
  X(int, cuCtxPushCurrent_v2, CUctx_st* context)                                                      \
  X(int, cuCtxPopCurrent_v2, CUctx_st** context)                                                      \
  X(int, cuModuleLoadData, CUmod_st** module, const void* image)                                      \
  X(int, cuModuleUnload, CUmod_st* module)                                                            \
  X(int, cuModuleGetFunction, CUfunc_st** function, CUmod_st* module, const char* name)               \
  X(int, cuLaunchKernel, CUfunc_st* function, unsigned grid_x, unsigned grid_y, unsigned grid_z,      \
    unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared_bytes, CUstream_st* stream, \
    void** parameters, void** extra)                                                                  \
  X(int, cuGetErrorString, int error, const char** text)

namespace opbuild {

struct DriverApi {
  OPBUILD_DRIVER_FUNCTIONS(OPBUILD_FUNCTION_POINTER)
};

}  // namespace opbuild
