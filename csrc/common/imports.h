// How a library gets what it needs from the process, with no link to CPython, OpenMP or the CUDA driver.
//
// It exports a list of names, each with the address of a pointer. Python looks each name up and fills that
// pointer in, so the two sides share no order that could drift apart.
#pragma once

#include "basics.h"

namespace opbuild {

struct Import {
  const char* name;  // null ends the list
  void* slot;
};

}  // namespace opbuild

// For lists of the form X(result, name, parameters): a member that points to each function.
#define OPBUILD_FUNCTION_POINTER(Result, name, ...) Result (*name)(__VA_ARGS__);
