// Fills rows straight from Python objects, several times faster than Python can. Part of both libraries.
//
// This is a shortcut for ordinary tensors. It changes nothing about those that it declines, and
// opbuild/kernels/table.py then either handles them or says what is wrong. Every function needs the GIL.
#include "apply.h"
#include "collect.h"

using namespace opbuild;

OPBUILD_EXPORT const Import* opbuild_python_imports() {
#define IMPORT(name) {#name, &py.name},
#define IMPORT_FUNCTION(Result, name, ...) IMPORT(name)
  static const Import imports[] = {OPBUILD_PYTHON_FUNCTIONS(IMPORT_FUNCTION) OPBUILD_PYTHON_OBJECTS(IMPORT)
                                       IMPORT(describe) IMPORT(impl_word){}};
  return imports;
}

OPBUILD_EXPORT uint64_t opbuild_collect(Gathering* gathering) { return collect(*gathering); }
OPBUILD_EXPORT void opbuild_count_steps(const Row* rows, int64_t count) { count_steps(rows, count); }
OPBUILD_EXPORT int opbuild_apply(Object request) { return apply(request); }
