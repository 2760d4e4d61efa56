// Changes the weights, the moments and the counters of a step in one call from Python.
//
// Python runs a signal handler, and raises KeyboardInterrupt, only between its own instructions. None lies
// inside this call, so either finds the step not begun or whole.
#pragma once

#include "../abi.h"
#include "api.h"

namespace opbuild {

// One call, with the entry point that it goes to and the status that comes back.
struct Launch {
  int (*entry)(const Call*);
  const Call* call;
  Object copies_in, copies_out;  // null, or lists of torch's copy functions with their arguments bound
  int32_t status;
};

struct Commit {
  Launch* launches;  // in the order in which they run
  int32_t count;
  int32_t tensor_counters;  // which kind each row's `counter` is
  int32_t undoes;
};

// Sets the host's counter of each wanted row of a call to the row's step, or to the step before it.
template <class Wanted>
void set_counters(const Commit& commit, const Call& call, bool to_step_before, Wanted wanted) {
  constexpr int kAhead = 8;
  Object number = nullptr;  // neighbouring rows nearly always have the same count, and can share its object
  int64_t value_of_number = -1;
  for (int64_t i = 0; i < call.count; ++i) {
    if (i + kAhead < call.count) __builtin_prefetch(call.rows[i + kAhead].counter);
    const Row& row = call.rows[i];
    if (!row.counter || row.step == kCountOnDevice || row.device != call.device || !wanted(i)) continue;
    const int64_t value = row.step - to_step_before;
    if (commit.tensor_counters) {
      *static_cast<float*>(row.counter) = stored_count(value);
      continue;
    }
    if (value != value_of_number) {
      py.Py_DecRef(number);
      number = py.PyLong_FromLongLong(value_of_number = value);
    }
    if (!number || py.PyObject_SetItem(Object(row.counter), py.step, number) != 0) break;
  }
  py.Py_DecRef(number);
}

// Counts first, while the states are still in the cache, and takes back what a failure did not reach.
inline bool run(const Commit& commit, Launch& launch) {
  const Call& call = *launch.call;
  set_counters(commit, call, commit.undoes, [](int64_t) { return true; });
  if (py.PyErr_Occurred()) return false;
  _ts* thread = py.PyEval_SaveThread();
  launch.status = launch.entry(&call);
  py.PyEval_RestoreThread(thread);
  if (launch.status == 0) return true;
  set_counters(commit, call, !commit.undoes, [&](int64_t i) { return !call.queued || !call.queued[i]; });
  return false;
}

// False if one of the functions raised.
inline bool call_each(Object functions) {
  for (intptr_t k = 0; functions && k < py.PyList_Size(functions) && !py.PyErr_Occurred(); ++k) {
    py.Py_DecRef(py.PyObject_CallFunctionObjArgs(py.PyList_GetItem(functions, k), Object{}));
  }
  return !py.PyErr_Occurred();
}

inline void commit(const Commit& commit) {
  for (int k = 0; k < commit.count; ++k) {
    Launch& launch = commit.launches[k];
    if (!call_each(launch.copies_in)) return;
    const bool succeeded = run(commit, launch);
    if (!call_each(launch.copies_out) || !succeeded)
      return;  // a call may have stepped its row, and then failed
  }
}

}  // namespace opbuild
