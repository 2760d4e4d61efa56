// One whole call of DeepSpeed's Adam functions, from its Python arguments to the kernel.
#pragma once

#include "row.h"

namespace opbuild {

constexpr int kDeclined = -2;

// The twins of the checks in opbuild/optim/kernels/hyperparameters.py, which owns the rules and the messages.
// tests/optim/kernels/test_twins.py holds the two together.
inline bool valid(const Group& g, int64_t step, double scale) {
  const auto finite = [](double x) { return x >= 0 && x < 3.4e38; };
  const auto fraction = [](double x) { return x >= 0 && x < 1; };
  const bool rate = g.lr >= -3.4e38 && g.lr < 3.4e38;
  const bool momentum = fraction(g.beta1) || (g.beta1 >= 1 + 0x1p-23 && g.beta1 < 2);
  return rate && momentum && fraction(g.beta2) && finite(g.eps) && finite(g.weight_decay) && step >= 1 &&
         scale == scale;
}

inline bool reversible(const Group& g) {
  return g.beta1 > 0 && g.beta2 > 0 && !(g.decoupled && g.lr * g.weight_decay == 1);
}

// Reads Python numbers, and remembers whether any was not one.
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

// Where a call goes: all that `apply` needs besides the call's own arguments.
struct CallTarget {
  int (*entry)(const Call*);
  void* stream;
  const void* session;
  Object count_threads;  // a function of torch's thread count and the elements, or null for a GPU
  int32_t device, undoes;
};

// DeepSpeed's order of arguments. The last two are optional, and the four tensors may be four lists.
enum Argument {
  kStep,
  kLr,
  kBeta1,
  kBeta2,
  kEps,
  kWeightDecay,
  kBiasCorrection,
  kParam,
  kGrad,
  kExpAvg,
  kExpAvgSq,
  kScale,
  kCopy,
  kMostArguments
};

// -1 if Python raised.
inline int thread_count(const CallTarget& target, int64_t elements) {
  if (!target.count_threads) return 1;
  const Owned torchs(py.PyObject_CallFunctionObjArgs(py.get_num_threads, Object{}));
  const Owned size(torchs ? py.PyLong_FromLongLong(elements) : nullptr);
  return size ? int(ask(target.count_threads, torchs, size)) : -1;
}

// `request` is (target, decoupled, count, arguments): a CallTarget in bytes, the AdamW mode, and a tuple
// that should hold the first `count` arguments. Returns what the target's entry returns, or kDeclined.
inline int apply(Object request) {
  CallTarget target;
  OPBUILD_MEMCPY(&target, py.PyBytes_AsString(py.PyTuple_GetItem(request, 0)), sizeof target);
  const Object arguments = py.PyTuple_GetItem(request, 3);
  const intptr_t given = py.PyTuple_Size(arguments);
  Numbers read;
  if (given != read.whole(py.PyTuple_GetItem(request, 2))) return kDeclined;
  Object a[kMostArguments] = {};
  for (int k = 0; k < given; ++k) a[k] = py.PyTuple_GetItem(arguments, k);

  const int64_t step = read.whole(a[kStep]);
  const double scale = a[kScale] ? read.real(a[kScale]) : 1;
  Group group{};
  group.lr = read.real(a[kLr]);
  group.beta1 = read.real(a[kBeta1]);
  group.beta2 = read.real(a[kBeta2]);
  group.eps = read.real(a[kEps]);
  group.weight_decay = read.real(a[kWeightDecay]);
  group.decoupled = read.whole(py.PyTuple_GetItem(request, 1)) != 0;
  group.bias_correction = read.whole(a[kBiasCorrection]) != 0;
  if (!read.fine || !valid(group, step, scale) || (target.undoes && !reversible(group))) return kDeclined;

  const bool lists = type_of(a[kParam]) == py.list_type;
  const int64_t count = lists ? py.PyList_Size(a[kParam]) : 1;
  for (int k = kGrad; lists && k <= kExpAvgSq; ++k) {
    if (type_of(a[k]) != py.list_type || py.PyList_Size(a[k]) != count) return kDeclined;
  }
  const Scratch<Row> rows(count);
  if (!rows) return kOutOfMemory;
  int64_t elements = 0;
  for (int64_t i = 0; i < count; ++i) {
    const auto tensor = [&](Argument k) { return lists ? py.PyList_GetItem(a[k], i) : a[k]; };
    Row& row = rows[i];
    if (!fill(row, 0, tensor(kParam), tensor(kGrad), tensor(kExpAvg), tensor(kExpAvgSq), a[kCopy]))
      return kDeclined;
    if (row.device != target.device) return kDeclined;
    row.step = step;
    elements += row.numel;
  }

  Call call{&rows[0], &group, nullptr,      target.stream, target.session,
            nullptr,  count,  float(scale), target.device, 1};
  // Handing the GIL over and back takes longer than so small a step.
  if (target.device == kCpu && elements < kWorthThreads) return target.entry(&call);
  call.threads = thread_count(target, elements);
  if (call.threads < 0) return kDeclined;  // Python raised, as a signal handler may, and the exception stands
  _ts* thread = py.PyEval_SaveThread();
  const int result = target.entry(&call);
  py.PyEval_RestoreThread(thread);
  return result;
}

}  // namespace opbuild
