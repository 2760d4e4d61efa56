// One whole call of DeepSpeed's Adam functions, from its Python arguments to the kernel.
#pragma once

#include <string.h>

#include "../adam/rounds.h"
#include "row.h"

namespace opbuild {

inline bool valid(const Group& g, int64_t step, double scale) {
  const auto finite = [](double x) { return x >= 0 && x <= 3.4e38; };
  return finite(g.lr) && finite(g.eps) && finite(g.weight_decay) && g.beta1 >= 0 && g.beta1 < 1 &&
         g.beta2 >= 0 && g.beta2 < 1 && step >= 1 && scale == scale;
}

inline bool reversible(const Group& g) { return g.beta1 > 0 && g.beta2 > 0 && g.lr * g.weight_decay != 1; }

struct Numbers {
  bool fine = true;

  long long whole(Object x) { return checked(py.PyLong_AsLongLong(x)); }
  double real(Object x) { return checked(py.PyFloat_AsDouble(x)); }

  template <class T>
  T checked(T value) {
    if (value == -1 && py.PyErr_Occurred()) {
      py.PyErr_Clear();
      fine = false;
    }
    return value;
  }
};

struct Route {
  int (*entry)(const Call*);
  void* stream;
  Object torch_threads;  // torch.get_num_threads, or null to use `instead_of_one` always
  int32_t device, undoes, instead_of_one, most;

  // As Policy.count in opbuild/threads.py.
  int threads() const {
    const Object answer = torch_threads ? py.PyObject_CallFunctionObjArgs(torch_threads, Object{}) : nullptr;
    if (!answer) return instead_of_one;
    const long long count = py.PyLong_AsLongLong(answer);
    py.Py_DecRef(answer);
    return count <= 1 ? instead_of_one : count < most ? int(count) : most;
  }
};

// `request` is (route, decoupled, count, arguments): a Route in
// bytes, the AdamW mode, and a tuple that should hold the first `count` of
//   step, lr, beta1, beta2, eps, weight_decay, bias_correction, param, grad, exp_avg, exp_avg_sq, scale, copy
// where the four tensors may be four lists. Returns what the route's entry returns, or kDeclined.
inline int apply(Object request) {
  constexpr int kDeclined = -2;
  Route route;
  memcpy(&route, py.PyBytes_AsString(py.PyTuple_GetItem(request, 0)), sizeof route);
  const Object arguments = py.PyTuple_GetItem(request, 3);
  const intptr_t given = py.PyTuple_Size(arguments);
  Numbers read;
  if (given != read.whole(py.PyTuple_GetItem(request, 2))) return kDeclined;
  Object a[13] = {};
  for (int k = 0; k < given; ++k) a[k] = py.PyTuple_GetItem(arguments, k);

  const int64_t step = read.whole(a[0]);
  const double scale = a[11] ? read.real(a[11]) : 1;
  const Group group{read.real(a[1]),
                    read.real(a[2]),
                    read.real(a[3]),
                    read.real(a[4]),
                    read.real(a[5]),
                    0,
                    read.whole(py.PyTuple_GetItem(request, 1)) != 0,
                    read.whole(a[6]) != 0};
  if (!read.fine || !valid(group, step, scale) || (route.undoes && !reversible(group))) return kDeclined;

  Object* tensors = a + 7;
  const bool lists = type_of(tensors[0]) == py.list_type;
  const int64_t count = lists ? py.PyList_Size(tensors[0]) : 1;
  for (int k = 1; lists && k < 4; ++k) {
    if (type_of(tensors[k]) != py.list_type || py.PyList_Size(tensors[k]) != count) return kDeclined;
  }
  const Scratch<Row> rows(count);
  if (!rows) return kOutOfMemory;
  int64_t elements = 0;
  for (int64_t i = 0; i < count; ++i) {
    const auto item = [&](int k) { return lists ? py.PyList_GetItem(tensors[k], i) : tensors[k]; };
    if (!fill(rows[i], 0, item(0), item(1), item(2), item(3), a[12])) return kDeclined;
    if (rows[i].device != route.device) return kDeclined;
    rows[i].step = step;
    elements += rows[i].numel;
  }

  Call call{&rows[0], &group, nullptr, route.stream, count, float(scale), route.device, 1};
  // Handing the GIL over and back takes longer than so small a step.
  if (route.device == kCpu && elements < kWorthThreads) return route.entry(&call);
  call.threads = route.threads();
  void* thread = py.PyEval_SaveThread();
  const int result = route.entry(&call);
  py.PyEval_RestoreThread(thread);
  return result;
}

}  // namespace opbuild
