// replay LIBRARY THREADS < rows > results: steps a library with no Python, so under emulators and sanitizers.
// Each array gets an allocation of exactly its size, so that ASan sees any access past an end.
#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

#include <string>
#include <vector>

#include "abi.h"
#include "common/imports.h"

using namespace opbuild;

static void take(void* to, size_t size) {
  if (size && fread(to, size, 1, stdin) != 1) exit(3);
}

template <class Visit>
static void each_array(Row& row, Visit visit) {
  const uint32_t f = row.format;
  visit(row.arrays.param, row.numel * width_of(param_dtype(f)));
  visit(row.arrays.grad, row.numel * width_of(grad_dtype(f)));
  visit(row.arrays.exp_avg, row.numel * width_of(moment_dtype(f)));
  const int64_t scale_bytes = (row.numel + kCodeBlock - 1) / kCodeBlock * 2 * sizeof(float);
  visit(row.arrays.exp_avg_sq, is_coded(f) ? scale_bytes : row.numel * width_of(moment_dtype(f)));
  if (copy_dtype(f) != kAbsent) visit(row.arrays.copy, row.numel * 2);
}

int main(int, char** argv) {
  void* library = dlopen(argv[1], RTLD_NOW);
  if (!library) return fputs(dlerror(), stderr), 2;
  for (const Import* wanted = ((const Import* (*)())dlsym(library, "opbuild_thread_imports"))(); wanted->name;
       ++wanted) {
    const std::string name = wanted->name;
    *(void**)wanted->slot = name == "pthread_create" ? (void*)pthread_create
                            : name == "pthread_join" ? (void*)pthread_join
                                                     : nullptr;
  }

  Group groups[2];
  int64_t count;
  take(groups, sizeof groups);
  take(&count, sizeof count);
  std::vector<Row> rows(count);
  for (Row& row : rows) {
    take(&row, sizeof row);
    each_array(row, [](void*& array, size_t size) { take(array = malloc(size), size); });
  }
  const Call call{rows.data(), groups, nullptr, nullptr, nullptr, nullptr, count, 0.75f, kCpu, atoi(argv[2])};
  Norm norm;
  if (((decltype(&opbuild_norm))dlsym(library, "opbuild_norm"))(&call, 0, 1, nullptr, &norm)) return 4;
  fwrite(&norm.squares, sizeof norm.squares, 1, stdout);
  for (const char* entry : {"opbuild_step", "opbuild_step", "opbuild_undo"}) {
    const auto run = (decltype(&opbuild_step))dlsym(library, entry);  // 8-bit moments have no undo
    if (run && run(&call)) return 4;
    for (Row& row : rows) each_array(row, [](void* array, size_t size) { fwrite(array, 1, size, stdout); });
  }
  for (Row& row : rows) each_array(row, [](void* array, size_t) { free(array); });
}
