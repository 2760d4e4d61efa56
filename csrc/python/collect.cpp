// Fills rows straight from Python objects, several times faster than Python can. Part of both libraries.
//
// This is a shortcut for ordinary tensors. It changes nothing about those that it declines, and
// opbuild/kernels/table.py then either handles them or says what is wrong. Every function needs the GIL.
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

// Writes each collected row's step, plus `offset`, to its state.
OPBUILD_EXPORT void opbuild_count_steps(const Row* rows, int64_t count, int64_t offset) {
  for (int64_t i = 0; i < count; ++i) {
    if (!rows[i].state) continue;
    const Object step = py.PyLong_FromLongLong(rows[i].step + offset);
    if (!step) return;
    py.PyDict_SetItem(rows[i].state, py.step, step);
    py.Py_DecRef(step);
  }
}

// One whole call of DeepSpeed's functions. `arguments` is the tuple
//   (entry, device, stream, threads, step, decoupled, bias_correction, lr, beta1, beta2, eps, weight_decay,
//    grad_scale, param, grad, exp_avg, exp_avg_sq, copy or None)
// where `entry` is the address of opbuild_step or opbuild_undo, and the four tensors may be four lists.
// Returns what `entry` returns, or kDeclined.
OPBUILD_EXPORT int opbuild_apply(Object arguments) {
  constexpr int kDeclined = -2;
  long long whole[7];
  double real[6];
  Object tensors[5];
  int at = 0;
  for (long long& x : whole)
    x = py.PyErr_Occurred() ? 0 : py.PyLong_AsLongLong(py.PyTuple_GetItem(arguments, at++));
  for (double& x : real)
    x = py.PyErr_Occurred() ? 0 : py.PyFloat_AsDouble(py.PyTuple_GetItem(arguments, at++));
  if (py.PyErr_Occurred()) {
    py.PyErr_Clear();
    return kDeclined;
  }
  for (Object& x : tensors) x = py.PyTuple_GetItem(arguments, at++);
  const auto [entry, device, stream, threads, step, decoupled, bias_correction] = whole;
  const Group group{real[0], real[1], real[2], real[3], real[4], 0, decoupled != 0, bias_correction != 0};
  if (!valid(group, step, real[5])) return kDeclined;

  const bool lists = type_of(tensors[0]) == py.list_type;
  const int64_t count = lists ? py.PyList_Size(tensors[0]) : 1;
  for (int k = 1; lists && k < 4; ++k) {
    if (type_of(tensors[k]) != py.list_type || py.PyList_Size(tensors[k]) != count) return kDeclined;
  }
  const Scratch<Row> rows(count);
  if (!rows) return kOutOfMemory;
  for (int64_t i = 0; i < count; ++i) {
    const auto item = [&](int k) { return lists ? py.PyList_GetItem(tensors[k], i) : tensors[k]; };
    const Object copy = tensors[4] == py.none ? nullptr : tensors[4];
    if (!fill(rows[i], 0, item(0), item(1), item(2), item(3), copy) || rows[i].device != device)
      return kDeclined;
    rows[i].step = step;
  }

  const Call call{&rows[0], &group,         nullptr,         (void*)stream,
                  count,    float(real[5]), int32_t(device), int32_t(threads)};
  void* thread = py.PyEval_SaveThread();
  const int result = reinterpret_cast<int (*)(const Call*)>(entry)(&call);
  py.PyEval_RestoreThread(thread);
  return result;
}
