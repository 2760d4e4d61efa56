// Keeps a setuptools extension from running on a CPU that lacks what it was built for.
//
// This file is compiled for the baseline CPU, with two macros. OPBUILD_INIT is the name of the module's
// PyInit function, which the op's own sources define as opbuild_guarded_init. OPBUILD_NEEDS lists the
// features.
#include <link.h>
#include <stdint.h>
#include <stdio.h>
#include <sys/auxv.h>
#include <sys/mman.h>
#include <unistd.h>
#ifdef __x86_64__
#include <cpuid.h>
#endif

extern "C" {
extern void* PyExc_ImportError __attribute__((weak));
void PyErr_SetString(void* type, const char* text) __attribute__((weak));
void* opbuild_guarded_init() __attribute__((weak));
extern char __ehdr_start __attribute__((visibility("hidden")));
}

namespace {

struct Feature {
  const char* name;
  unsigned word, bit;  // CPUID's leaf, or the key in the auxiliary vector
  unsigned subleaf, place,
      state;  // for CPUID: which register has the bit, and the bits of XCR0 that the OS must set
};

#ifdef __x86_64__
bool has(const Feature& feature) {
  unsigned registers[4], state = 0, high;
  __get_cpuid_count(1, 0, registers, registers + 1, registers + 2, registers + 3);
  if (registers[2] & bit_OSXSAVE) __asm__("xgetbv" : "=a"(state), "=d"(high) : "c"(0));
  return __get_cpuid_count(feature.word, feature.subleaf, registers, registers + 1, registers + 2,
                           registers + 3) &&
         registers[feature.place] >> feature.bit & 1 && (state & feature.state) == feature.state;
}
#else
bool has(const Feature& feature) { return getauxval(feature.word) >> feature.bit & 1; }
#endif

char refusal[160];

void do_nothing() {}

// The op's static initialisers are built for its own CPU too, and the loader runs them before Python can ask.
void skip_the_other_initialisers() {
  void (**first)() = nullptr;
  size_t bytes = 0;
  for (ElfW(Dyn)* entry = _DYNAMIC; entry->d_tag != DT_NULL; ++entry) {
    if (entry->d_tag == DT_INIT_ARRAY)
      first = reinterpret_cast<void (**)()>(&__ehdr_start + entry->d_un.d_ptr);
    if (entry->d_tag == DT_INIT_ARRAYSZ) bytes = entry->d_un.d_val;
  }
  uintptr_t start = reinterpret_cast<uintptr_t>(first), page = start & -uintptr_t(sysconf(_SC_PAGESIZE));
  if (mprotect(reinterpret_cast<void*>(page), start + bytes - page, PROT_READ | PROT_WRITE)) return;
  for (size_t i = 0; i < bytes / sizeof *first; ++i) first[i] = do_nothing;
}

__attribute__((constructor(101))) void check_the_cpu() {
  static const Feature needed[] = {OPBUILD_NEEDS};
  for (const Feature& feature : needed) {
    if (has(feature)) continue;
    snprintf(refusal, sizeof refusal, "opbuild: this extension needs %s, which this CPU or its OS lacks",
             feature.name);
    if (!opbuild_guarded_init) fprintf(stderr, "%s\n", refusal);  // no import will follow that could raise
    skip_the_other_initialisers();
    return;
  }
}

}  // namespace

extern "C" __attribute__((visibility("default"))) void* OPBUILD_INIT() {
  if (!*refusal && opbuild_guarded_init) return opbuild_guarded_init();
  PyErr_SetString(PyExc_ImportError, *refusal ? refusal : "this extension defines no Python module");
  return nullptr;
}
