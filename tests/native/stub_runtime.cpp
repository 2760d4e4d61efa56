// As much of CUDA's runtime as nvcc's host code for fused_adam calls. Each launch runs the translated PTX.
#include <string.h>

#include <map>

#include "ptx/launch.h"

struct dim3 {
  unsigned x, y, z;
};

// nvcc's own start-up code fills it, perhaps before this file's has run.
static std::map<const void*, const Kernel*>& registered() {
  static std::map<const void*, const Kernel*> by_host_function;
  return by_host_function;
}

extern "C" {
extern const Kernel ptx_kernels[];

// Launches fail with `stub_error` once `stub_launches` has reached `stub_fails_from`.
int64_t stub_launches, stub_stream, stub_error, stub_fails_from, stub_device, stub_devices_set,
    stub_wide_bytes;

void** __cudaRegisterFatBinary(void* binary) { return static_cast<void**>(binary); }
void __cudaRegisterFatBinaryEnd(void**) {}
void __cudaUnregisterFatBinary(void**) {}
void __cudaRegisterFunction(void**, const char* host_function, char*, const char* name) {
  for (const Kernel* kernel = ptx_kernels; kernel->name; ++kernel) {
    if (!strcmp(kernel->name, name)) registered()[host_function] = kernel;
  }
}
// Only a launch with <<< >>> would call these.
void __cudaInitModule() { abort(); }
void __cudaPopCallConfiguration() { abort(); }
void __cudaGetKernel() { abort(); }
void __cudaLaunchKernel() { abort(); }

int cudaGetDevice(int* device) { return *device = int(stub_device), 0; }
int cudaSetDevice(int device) { return stub_device = device, ++stub_devices_set, 0; }
const char* cudaGetErrorString(int) { return "a stand-in's failure"; }

int cudaLaunchKernel(const void* function, dim3 grid, dim3 block, void** arguments, size_t, void* stream) {
  constexpr int kInvalidConfiguration = 9;
  if (stub_error && stub_launches >= stub_fails_from) return int(stub_error);
  if (grid.x == 0 || grid.x > INT32_MAX || block.x > opbuild::kThreads) return kInvalidConfiguration;
  ++stub_launches;
  stub_stream = int64_t(stream);
  const machine::Fault fault = launch(*registered().at(function), grid.x, block.x, arguments[0]);
  stub_wide_bytes = machine::wide_bytes;
  return fault;
}
}
