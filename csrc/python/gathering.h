// What opbuild/optim/step.py hands the native gatherer, and one parameter as the gatherer finds it.
#pragma once

#include "offloaded.h"

namespace opbuild {

struct Gathering {
  // These hold for the whole step.
  Object states;
  Object bucket_of;  // a function of a DTensor and its row. It gives -1 for one that cannot be a parameter.
  Object stepped, declined;  // lists that receive each parameter with a gradient, or else its index
  Object held;               // a list that keeps alive what the rows point to
  Row* rows;                 // those of the whole step
  int32_t tensor_counters;   // whether a "step" on the host is a tensor, or else an int

  // These are set anew for each parameter group.
  int32_t group;
  Object params;
  int64_t first;  // the row of the first of `params`
  uint32_t options;
  int32_t takes_codes;
  int32_t needs_counts_on_device;  // for its parameters on GPUs
  Offloaded offloaded;

  // These are carried from one group to the next.
  intptr_t cursor;   // into `states`
  uint64_t devices;  // bit 0 for the CPU, bit n + 1 for cuda:n
  int64_t cpu_elements;
  int64_t counts_on_device;
};

enum Role { kWeight, kGradient, kFirstMoment, kSecondMoment, kMasterWeight, kStepCount, kRoles };

struct Parameter {
  Object object;
  Object parts[kRoles];  // null where there is none
  Object state;
  int32_t bucket;
  bool has_codes;  // then the two moments are the codes and the scales
};

// Takes over a new reference, and keeps it until the step is over. Another thread may drop an object
// whenever Python code runs, while the kernel runs, and in free-threaded Python at any time.
inline Object hold(const Gathering& g, Object made) {
  const Owned object(made);
  return object && py.PyList_Append(g.held, object) == 0 ? made : nullptr;
}

// Null if the state has no such entry.
inline Object entry_of(const Gathering& g, Object state, Object key) {
  const Object found = py.PyObject_GetItem(state, key);
  if (!found) py.PyErr_Clear();
  return hold(g, found);
}

}  // namespace opbuild
