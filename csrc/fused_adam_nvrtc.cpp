// fused_adam around NVRTC's images: queues the kernels on the caller's stream through the CUDA driver.
//
// Nothing here runs when the library is opened, so a process may still fork after a load.
#include "cuda/batching.h"
#include "cuda/driver_api.h"

using namespace opbuild;

// The build writes this. `name` is nvcc's for the same code: "sm_90" is a cubin, and "compute_90" is PTX.
// Null if the library has no such image.
extern "C" const void* opbuild_image(const char* name);

namespace {

DriverApi driver;

#define NAME(name, unused) #name,
constexpr const char* kKernelNames[kKernels] = {OPBUILD_STEP_KERNELS(NAME) OPBUILD_OTHER_KERNELS(NAME)};

// The kernels as loaded on one device. It lasts as long as the process, and never changes.
struct Session {
  CUctx_st* context;  // the device's primary one, which torch uses too
  CUfunc_st* kernels[kKernels];
};

// A thread may have any context current, or none. It gets back the one that it had.
template <class Work>
int in_context(CUctx_st* context, Work work) {
  if (const int error = driver.cuCtxPushCurrent_v2(context)) return error;
  const int error = work();
  CUctx_st* popped;
  const int error_in_pop = driver.cuCtxPopCurrent_v2(&popped);
  return error ? error : error_in_pop;
}

// Every kernel is looked up now, so that none can turn out to be missing in the middle of a step.
int load_kernels(Session& session, const void* image) {
  CUmod_st* module;
  if (const int error = driver.cuModuleLoadData(&module, image)) return error;
  for (int k = 0; k < kKernels; ++k) {
    if (const int error = driver.cuModuleGetFunction(&session.kernels[k], module, kKernelNames[k])) {
      driver.cuModuleUnload(module);
      return error;
    }
  }
  return 0;
}

struct DriverLauncher {
  const Session& session;
  CUstream_st* stream;

  explicit DriverLauncher(const Call& call)
      : session(*static_cast<const Session*>(call.session)), stream(static_cast<CUstream_st*>(call.stream)) {}

  int launch(int kernel, uint32_t blocks, uint32_t threads, void* argument) const {
    return driver.cuLaunchKernel(session.kernels[kernel], blocks, 1, 1, threads, 1, 1, 0, stream, &argument,
                                 nullptr);
  }
};

}  // namespace

OPBUILD_EXPORT const Import* opbuild_driver_imports() {
#define IMPORT(Result, name, ...) {#name, &driver.name},
  static const Import imports[] = {OPBUILD_DRIVER_FUNCTIONS(IMPORT){}};
  return imports;
}

// Loads one image on one device. Every call for that device then brings `*opened` along as its session.
OPBUILD_EXPORT int opbuild_open_device(int ordinal, const char* image_name, void** opened) {
  const void* image = opbuild_image(image_name);
  if (!image) return kInvalidValue;
  Session session;
  int device;
  if (const int error = driver.cuInit(0)) return error;
  if (const int error = driver.cuDeviceGet(&device, ordinal)) return error;
  if (const int error = driver.cuDevicePrimaryCtxRetain(&session.context, device)) return error;

  void* kept = malloc(sizeof session);
  const int error =
      kept ? in_context(session.context, [&] { return load_kernels(session, image); }) : kOutOfMemory;
  if (error) {
    free(kept);
    driver.cuDevicePrimaryCtxRelease_v2(device);
    return error;
  }
  *opened = OPBUILD_MEMCPY(kept, &session, sizeof session);
  return 0;
}

OPBUILD_EXPORT int opbuild_step(const Call* call) {
  const DriverLauncher launcher(*call);
  return in_context(launcher.session.context, [&] { return queue_step(*call, launcher); });
}

OPBUILD_EXPORT int opbuild_norm(const Call* call, int32_t bucket, double limit, double* scratch, Norm* out) {
  const DriverLauncher launcher(*call);
  return in_context(launcher.session.context,
                    [&] { return queue_norm(*call, bucket, limit, scratch, out, launcher); });
}

OPBUILD_EXPORT const char* opbuild_error_text(int error) {
  const char* text = nullptr;
  return driver.cuGetErrorString(error, &text) == 0 ? text : "an error that this driver does not know";
}
