// For the tests of the machine itself: runs a program's first kernel on one warp, with one array as its
// argument.
#include "machine.h"

extern "C" int run_first(const Kernel* kernels, u64 array, u64 bytes) {
  return machine::run(kernels[0], 1, machine::kLanes, &array, {{array, array + bytes, true}});
}
