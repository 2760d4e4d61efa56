// The part of both libraries that handles Python objects. Every function needs the GIL.
//
// `collect` and `apply` fill rows several times faster than Python can. They change nothing about the tensors
// that they decline, and opbuild/optim/kernels/table.py then either handles those or says what is wrong.
#include "apply.h"
#include "collect.h"
#include "commit.h"

using namespace opbuild;

OPBUILD_EXPORT const Import* opbuild_python_imports() {
#define IMPORT(name) {#name, &py.name},
#define IMPORT_FUNCTION(Result, name, ...) IMPORT(name)
  static const Import imports[] = {OPBUILD_PYTHON_FUNCTIONS(IMPORT_FUNCTION) OPBUILD_PYTHON_OBJECTS(IMPORT)
                                       OPBUILD_PYTHON_PLACES(IMPORT) IMPORT(describe){}};
  return imports;
}

OPBUILD_EXPORT void opbuild_collect(Gathering* gathering) { collect(*gathering); }
OPBUILD_EXPORT void opbuild_commit(const Commit* changes) { commit(*changes); }

// Python calls this as one of its own built-in functions, since ctypes would show on small tensors.
OPBUILD_EXPORT Object opbuild_apply(Object, Object request) {
  const int status = apply(request);
  return py.PyErr_Occurred() ? nullptr : py.PyLong_FromLongLong(status);
}
