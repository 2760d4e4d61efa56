// A libcuda.so.1 that refuses what cuda.h says the real one does, and runs each launch on the host.
//
// FAKE_GPUS="90,80" lists its GPUs, and FAKE_DRIVER=12040 is its version. It takes real images. For each it
// runs the translated PTX of the same kernels, from the libraries in FAKE_PROGRAM. With FAKE_SPOILED naming a
// kernel, that one does nothing.
//
// A stream that is being captured records its launches, with their arguments as they are then. Once a test
// has declared any memory with fake_allocate, a kernel may touch only such memory, and registered host
// memory.
#include <cuda.h>
#include <dlfcn.h>
#include <sys/mman.h>
#include <unistd.h>

#include <mutex>
#include <set>
#include <sstream>
#include <utility>
#include <vector>

#include "image.h"
#include "ptx/launch.h"

struct CUctx_st {
  int capability, retained = 0;
  int64_t launches = 0;
  CUstream last_stream = nullptr;
  Image last_image;
};
struct Recorded {
  const Kernel* kernel;
  unsigned blocks, threads;
  std::vector<char> argument;
};
struct CUgraph_st : std::vector<Recorded> {};
struct CUstream_st {
  CUcontext context;
  CUgraph capture = nullptr;
};
struct CUmod_st {
  CUcontext context;
  Image image;
};
struct CUfunc_st {
  CUmodule module;
  std::string name;
};

namespace {

const std::map<std::string, const Kernel*>& kernels() {
  static const auto by_name = [] {
    std::map<std::string, const Kernel*> found;
    std::istringstream programs(getenv("FAKE_PROGRAM"));
    for (std::string path; std::getline(programs, path, ':');) {
      const void* listed = dlsym(dlopen(path.c_str(), RTLD_NOW), "ptx_kernels");
      for (auto* kernel = static_cast<const Kernel*>(listed); kernel->name; ++kernel)
        found[kernel->name] = kernel;
    }
    return found;
  }();
  return by_name;
}

std::mutex mutex;
pid_t started_in;
std::vector<CUctx_st> contexts;  // the primary one of each device
std::set<CUstream> streams;
std::set<CUmodule> modules;
std::set<std::string> launched;
thread_local std::vector<CUcontext> stack;
std::map<u64, u64> allocated, registered;  // the end of each range, by its start
int waits;

bool is_within(const std::map<u64, u64>& ranges, u64 start, u64 end) {
  const auto after = ranges.upper_bound(start);
  return after != ranges.begin() && end <= std::prev(after)->second;
}

CUresult run(const Recorded& work) {
  for (const machine::Region& region : regions_for(*work.kernel, work.argument.data())) {
    const bool is_known =
        is_within(allocated, region.start, region.end) || is_within(registered, region.start, region.end);
    if (!allocated.empty() && !is_known) return CUDA_ERROR_ILLEGAL_ADDRESS;
  }
  return CUresult(launch(*work.kernel, work.blocks, work.threads, work.argument.data()));
}

struct Fault {
  std::string function;
  int after;
  CUresult error;
} fault;

CUresult injected(const char* function) {
  return fault.function == function && fault.after-- == 0 ? fault.error : CUDA_SUCCESS;
}

bool is_device(int device) { return device >= 0 && device < int(contexts.size()); }

bool runs_on(const Image& image, int capability) {
  return image.arch <= capability && (image.is_ptx || image.arch / 10 == capability / 10);
}

}  // namespace

// A forked child cannot use the driver that its parent started.
#define ENTER                                                    \
  const std::lock_guard<std::mutex> lock(mutex);                 \
  if (started_in != getpid()) return CUDA_ERROR_NOT_INITIALIZED; \
  if (const CUresult error = injected(__func__)) return error
#define ENTER_WITH_CONTEXT \
  ENTER;                   \
  if (stack.empty()) return CUDA_ERROR_INVALID_CONTEXT

CUresult cuDriverGetVersion(int* version) { return *version = atoi(getenv("FAKE_DRIVER")), CUDA_SUCCESS; }

CUresult cuGetErrorString(CUresult error, const char** text) {
  *text = error <= CUDA_ERROR_UNKNOWN ? "a stand-in's failure" : nullptr;
  return *text ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuInit(unsigned flags) {
  const std::lock_guard<std::mutex> lock(mutex);
  if (flags) return CUDA_ERROR_INVALID_VALUE;
  if (started_in) return started_in == getpid() ? injected(__func__) : CUDA_ERROR_NOT_INITIALIZED;
  const char* visible = getenv("CUDA_VISIBLE_DEVICES");
  if (visible && !*visible) return CUDA_ERROR_NO_DEVICE;
  for (char* at = getenv("FAKE_GPUS"); *at; at += *at == ',') contexts.push_back({int(strtol(at, &at, 10))});
  started_in = getpid();
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetCount(int* count) {
  ENTER;
  return *count = int(contexts.size()), CUDA_SUCCESS;
}

// A handle is not its ordinal, so that a caller who confuses the two is caught.
constexpr int kFirstHandle = 100;

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  ENTER;
  return is_device(ordinal) ? (*device = kFirstHandle + ordinal, CUDA_SUCCESS) : CUDA_ERROR_INVALID_DEVICE;
}

#define ENTER_WITH_DEVICE                                                  \
  ENTER;                                                                   \
  if (!is_device(device - kFirstHandle)) return CUDA_ERROR_INVALID_DEVICE; \
  CUctx_st& primary = contexts[device - kFirstHandle]

CUresult cuDeviceGetName(char* name, int size, CUdevice device) {
  ENTER_WITH_DEVICE;
  return snprintf(name, size, "Fake %d", primary.capability), CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
  ENTER_WITH_DEVICE;
  const std::map<CUdevice_attribute, int> known = {
      {CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, primary.capability / 10},
      {CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, primary.capability % 10},
      {CU_DEVICE_ATTRIBUTE_COMPUTE_MODE,
       getenv("FAKE_EXCLUSIVE") ? CU_COMPUTEMODE_EXCLUSIVE_PROCESS : CU_COMPUTEMODE_DEFAULT}};
  return known.count(attribute) ? (*value = known.at(attribute), CUDA_SUCCESS) : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  ENTER_WITH_DEVICE;
  return ++primary.retained, *context = &primary, CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRelease(CUdevice device) {
  ENTER_WITH_DEVICE;
  return primary.retained ? (--primary.retained, CUDA_SUCCESS) : CUDA_ERROR_INVALID_CONTEXT;
}

CUresult cuCtxPushCurrent(CUcontext context) {
  ENTER;
  return context && context->retained ? (stack.push_back(context), CUDA_SUCCESS) : CUDA_ERROR_INVALID_CONTEXT;
}

CUresult cuCtxPopCurrent(CUcontext* context) {
  ENTER_WITH_CONTEXT;
  if (context) *context = stack.back();
  return stack.pop_back(), CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext* context) {
  ENTER;
  return *context = stack.empty() ? nullptr : stack.back(), CUDA_SUCCESS;
}

CUresult cuStreamCreate(CUstream* stream, unsigned) {
  ENTER_WITH_CONTEXT;
  return streams.insert(*stream = new CUstream_st{stack.back()}), CUDA_SUCCESS;
}

CUresult cuMemAlloc(CUdeviceptr* address, size_t size) {
  ENTER_WITH_CONTEXT;
  return *address = CUdeviceptr(aligned_alloc(256, (size + 255) / 256 * 256)), CUDA_SUCCESS;
}

CUresult cuMemcpyHtoD(CUdeviceptr to, const void* from, size_t size) {
  ENTER_WITH_CONTEXT;
  return memcpy(reinterpret_cast<void*>(to), from, size), CUDA_SUCCESS;
}

CUresult cuMemcpyDtoH(void* to, CUdeviceptr from, size_t size) {
  ENTER_WITH_CONTEXT;
  return memcpy(to, reinterpret_cast<void*>(from), size), CUDA_SUCCESS;
}

CUresult cuModuleLoadData(CUmodule* module, const void* bytes) {
  ENTER_WITH_CONTEXT;
  const Image image = read_image(bytes);
  if (!image.arch) return CUDA_ERROR_INVALID_IMAGE;
  if (!runs_on(image, stack.back()->capability)) return CUDA_ERROR_NO_BINARY_FOR_GPU;
  stack.back()->last_image = image;
  return modules.insert(*module = new CUmod_st{stack.back(), image}), CUDA_SUCCESS;
}

CUresult cuModuleUnload(CUmodule module) {
  ENTER_WITH_CONTEXT;
  return modules.erase(module) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_HANDLE;
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  ENTER_WITH_CONTEXT;
  if (!modules.count(module)) return CUDA_ERROR_INVALID_HANDLE;
  if (!module->image.argument_sizes.count(name)) return CUDA_ERROR_NOT_FOUND;
  return *function = new CUfunc_st{module, name}, CUDA_SUCCESS;
}

CUresult cuLaunchKernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                        unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared_bytes,
                        CUstream stream, void** parameters, void** extra) {
  ENTER_WITH_CONTEXT;
  const CUcontext context = stack.back();
  if (!function || !modules.count(function->module) || function->module->context != context) {
    return CUDA_ERROR_INVALID_HANDLE;
  }
  if (stream && (!streams.count(stream) || stream->context != context)) return CUDA_ERROR_INVALID_HANDLE;
  const bool is_a_line = grid_y == 1 && grid_z == 1 && block_y == 1 && block_z == 1 && !shared_bytes;
  const bool fits = grid_x && grid_x <= INT32_MAX && block_x && block_x <= opbuild::kThreads;
  if (!is_a_line || !fits || !parameters || extra) return CUDA_ERROR_INVALID_VALUE;
  const size_t size = function->module->image.argument_sizes[function->name];
  if (size > 4096 && atoi(getenv("FAKE_DRIVER")) < 12010) return CUDA_ERROR_NOT_SUPPORTED;
  ++context->launches;
  context->last_stream = stream;
  launched.insert(function->name);
  const char* spoiled = getenv("FAKE_SPOILED");
  if (spoiled && function->name == spoiled) return CUDA_SUCCESS;
  const Kernel* kernel = kernels().at(function->name);
  if (size != kernel->argument_size) abort();  // the image is from another version of CUDA
  const char* argument = static_cast<const char*>(parameters[0]);
  const Recorded work{kernel, grid_x, block_x, {argument, argument + size}};
  return stream && stream->capture ? (stream->capture->push_back(work), CUDA_SUCCESS) : run(work);
}

CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode) {
  ENTER_WITH_CONTEXT;
  return stream->capture ? CUDA_ERROR_ILLEGAL_STATE : (stream->capture = new CUgraph_st, CUDA_SUCCESS);
}

CUresult cuStreamEndCapture(CUstream stream, CUgraph* graph) {
  ENTER_WITH_CONTEXT;
  return (*graph = std::exchange(stream->capture, nullptr)) ? CUDA_SUCCESS : CUDA_ERROR_ILLEGAL_STATE;
}

// A graph needs no instance here.
CUresult cuGraphLaunch(CUgraphExec graph, CUstream) {
  ENTER_WITH_CONTEXT;
  for (const Recorded& work : *reinterpret_cast<CUgraph>(graph)) {
    if (const CUresult error = run(work)) return error;
  }
  return CUDA_SUCCESS;
}

CUresult cuStreamSynchronize(CUstream stream) {
  ENTER_WITH_CONTEXT;
  return stream && stream->capture ? CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED : (++waits, CUDA_SUCCESS);
}

CUresult cuCtxSynchronize() {
  ENTER_WITH_CONTEXT;
  return ++waits, CUDA_SUCCESS;
}

CUresult cuMemHostRegister(void* start, size_t size, unsigned flags) {
  ENTER_WITH_CONTEXT;
  if (!size || flags != (CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP))
    return CUDA_ERROR_INVALID_VALUE;
  const auto next = registered.lower_bound(u64(start) + size);
  if (next != registered.begin() && std::prev(next)->second > u64(start)) {
    return CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED;
  }
  return registered[u64(start)] = u64(start) + size, CUDA_SUCCESS;
}

CUresult cuMemHostGetDevicePointer(CUdeviceptr* address, void* start, unsigned) {
  ENTER_WITH_CONTEXT;
  return *address = u64(start),
         is_within(registered, u64(start), u64(start) + 1) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

// Memory must still be mapped when it is unregistered, or the real driver fails later.
CUresult cuMemHostUnregister(void* start) {
  ENTER_WITH_CONTEXT;
  if (msync(start, 1, MS_ASYNC) != 0) abort();
  return registered.erase(u64(start)) ? CUDA_SUCCESS : CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED;
}

// For the tests.
extern "C" {
// The call of `function` that follows `after` good ones returns `error`.
void fake_fail(const char* function, int after, int error) { fault = {function, after, CUresult(error)}; }
void fake_allocate(u64 start, size_t size) { allocated[start] = start + size; }
void fake_free(u64 start) { allocated.erase(start); }
int fake_waits() { return waits; }
int fake_is_initialised() { return started_in != 0; }
int fake_launches(int ordinal) { return int(contexts.at(ordinal).launches); }
int fake_retained(int ordinal) { return contexts.at(ordinal).retained; }
int fake_modules() { return int(modules.size()); }
int fake_kernels_never_launched() { return int(kernels().size() - launched.size()); }
int fake_is_last_stream(int ordinal, CUstream stream) { return contexts.at(ordinal).last_stream == stream; }
// Negative for PTX.
int fake_loaded_arch(int ordinal) {
  const Image& image = contexts.at(ordinal).last_image;
  return image.is_ptx ? -image.arch : image.arch;
}
}
