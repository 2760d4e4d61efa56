// A libcuda.so.1 that only lists GPUs. FAKE_GPUS="90,80" gives them, and FAKE_DRIVER=12040 the version.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static bool initialised;

static int capability(int device) {
  const char* at = getenv("FAKE_GPUS");
  for (; at && device > 0; --device) at = strchr(at, ',') ? strchr(at, ',') + 1 : nullptr;
  return at ? atoi(at) : 0;
}

extern "C" {
int fake_is_initialised() { return initialised; }
int cuDriverGetVersion(int* version) { return *version = atoi(getenv("FAKE_DRIVER")), 0; }
int cuInit(unsigned) {
  if (!strcmp(getenv("FAKE_GPUS"), "crash")) abort();
  const char* visible = getenv("CUDA_VISIBLE_DEVICES");
  return initialised = capability(0) && !(visible && !*visible), initialised ? 0 : 100;
}
int cuDeviceGetCount(int* count) {
  for (*count = 0; capability(*count);) ++*count;
  return initialised ? 0 : 3;
}
int cuDeviceGet(int* device, int ordinal) { return *device = ordinal, 0; }
int cuDeviceGetName(char* name, int size, int device) {
  return snprintf(name, size, "Fake %d", capability(device)), 0;
}
int cuDeviceGetAttribute(int* value, int attribute, int device) {
  return *value = attribute == 75 ? capability(device) / 10 : capability(device) % 10,
         attribute == 75 || attribute == 76 ? 0 : 1;
}
}
