// Fills rows straight from Python objects, several times faster than Python can. Part of both libraries.
//
// This is a shortcut for ordinary tensors. It changes nothing about those that it declines, and
// opbuild/kernels/table.py then either handles them or says what is wrong. Every function needs the GIL.
#include "apply.h"
#include "collect.h"

using namespace opbuild;

OPBUILD_EXPORT void opbuild_bind_python(const PythonApi* api) { py = *api; }
OPBUILD_EXPORT uint64_t opbuild_collect(Gathering* gathering) { return collect(*gathering); }
OPBUILD_EXPORT void opbuild_count_steps(const Row* rows, int64_t count) { count_steps(rows, count); }
OPBUILD_EXPORT int opbuild_apply(Object request) { return apply(request); }
