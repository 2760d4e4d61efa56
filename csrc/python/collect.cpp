// Fills rows straight from Python objects, several times faster than Python can. Part of both libraries.
//
// This is a shortcut for ordinary tensors. It changes nothing about those that it declines, and
// opbuild/kernels/table.py then either handles them or says what is wrong. Every function needs the GIL.
#include <string.h>

#include "../adam/rounds.h"
#include "tensors.h"

using namespace opbuild;

namespace {

// `copy` is null, a 16-bit output, or with kMaster the weight that `param` is the master of.
bool fill(Row& row, uint32_t options, Object param, Object grad, Object exp_avg, Object exp_avg_sq,
          Object copy) {
  const Object objects[] = {param, grad, exp_avg, exp_avg_sq, copy};
  Tensor t[5];
  for (int i = 0; i < (copy ? 5 : 4); ++i) {
    if (!t[i].read(objects[i]) || !(i == 0 ? t[0].dense() : t[i].laid_out_like(t[0]))) return false;
    for (int j = 0; j < i; ++j) {
      if (t[i].overlaps(t[j])) return false;
    }
  }
  const Dtype weight = options & kMaster ? t[4].dtype : t[0].dtype, moments = t[2].dtype;
  if (t[3].dtype != moments || (moments != kFloat32 && moments != weight)) return false;
  if (copy && (t[0].dtype != kFloat32 || t[4].dtype == kFloat32)) return false;
  if (t[0].dtype != kBFloat16 && moments != kBFloat16) options &= ~kStochastic;
  row.arrays = {t[0].data, t[1].data, t[2].data, t[3].data, copy ? t[4].data : nullptr};
  row.numel = t[0].numel;
  row.device = t[0].device;
  row.format = make_format(t[0].dtype, t[1].dtype, moments, copy ? t[4].dtype : kAbsent) | options;
  return true;
}

bool fill_from_state(Row& row, uint32_t options, Object param, Object grad, Object state, Object held) {
  if (!state) return false;
  const Object step = py.PyDict_GetItem(state, py.step);
  if (!step || type_of(step) != py.int_type) return false;
  const long long done = py.PyLong_AsLongLong(step);
  if (done < 0 || done == INT64_MAX) {
    py.PyErr_Clear();
    return false;
  }
  const Object exp_avg = py.PyDict_GetItem(state, py.exp_avg);
  const Object exp_avg_sq = py.PyDict_GetItem(state, py.exp_avg_sq);
  const Object master = options & kMaster ? py.PyDict_GetItem(state, py.master_param) : nullptr;
  Row filled{};
  if (master) {
    if (!fill(filled, options, master, grad, exp_avg, exp_avg_sq, param)) return false;
  } else {
    if (!fill(filled, options & ~kMaster, param, grad, exp_avg, exp_avg_sq, nullptr)) return false;
    if (options & kMaster && param_dtype(filled.format) != kFloat32) return false;
  }
  // Another thread may drop these while the kernel runs without the GIL.
  const Object borrowed[] = {state, grad, exp_avg, exp_avg_sq, master};
  for (const Object object : borrowed) {
    if (object && py.PyList_Append(held, object) != 0) return false;
  }
  filled.state = state;
  filled.step = done + 1;
  row = filled;
  return true;
}

bool valid(const Group& g, int64_t step, double scale) {
  const auto finite = [](double x) { return x >= 0 && x <= 3.4e38; };
  return finite(g.lr) && finite(g.eps) && finite(g.weight_decay) && g.beta1 >= 0 && g.beta1 < 1 &&
         g.beta2 >= 0 && g.beta2 < 1 && step >= 1 && scale == scale;
}

bool reversible(const Group& g) { return g.beta1 > 0 && g.beta2 > 0 && g.lr * g.weight_decay != 1; }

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

}  // namespace

OPBUILD_EXPORT void opbuild_bind_python(const PythonApi* api) { py = *api; }

// Fills one row for each parameter of a group that has a gradient, and appends that parameter to `stepped`,
// or else its index to `declined`. Returns the devices met: bit 0 for the CPU, bit n + 1 for cuda:n.
OPBUILD_EXPORT uint64_t opbuild_collect(Row* rows, int64_t count, int32_t group, uint32_t options,
                                        Object params, Object states, Object stepped, Object held,
                                        Object declined) {
  uint64_t devices = 0;
  for (int64_t i = 0; i < count && !py.PyErr_Occurred(); ++i) {
    const Object param = py.PyList_GetItem(params, i);
    const Object grad = param ? py.PyObject_GetAttr(param, py.grad) : nullptr;
    if (!grad) break;
    if (grad != py.none) {
      if (fill_from_state(rows[i], options, param, grad, py.PyDict_GetItem(states, param), held) &&
          rows[i].device < 63) {
        rows[i].group = group;
        devices |= uint64_t{1} << (rows[i].device + 1);
        py.PyList_Append(stepped, param);
      } else if (const Object index = py.PyLong_FromLongLong(i)) {
        rows[i] = {};
        py.PyList_Append(declined, index);
        py.Py_DecRef(index);
      }
    }
    py.Py_DecRef(grad);
  }
  return devices;
}

// Writes each collected row's step to its state.
OPBUILD_EXPORT void opbuild_count_steps(const Row* rows, int64_t count) {
  for (int64_t i = 0; i < count; ++i) {
    if (!rows[i].state) continue;
    const Object step = py.PyLong_FromLongLong(rows[i].step);
    if (!step) return;
    py.PyDict_SetItem(rows[i].state, py.step, step);
    py.Py_DecRef(step);
  }
}

// One whole call of DeepSpeed's functions. `request` is (route, decoupled, count, arguments): a Route in
// bytes, the AdamW mode, and a tuple that should hold the first `count` of
//   step, lr, beta1, beta2, eps, weight_decay, bias_correction, param, grad, exp_avg, exp_avg_sq, scale, copy
// where the four tensors may be four lists. Returns what the route's entry returns, or kDeclined.
OPBUILD_EXPORT int opbuild_apply(Object request) {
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
