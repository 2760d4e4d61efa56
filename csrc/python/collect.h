// Gathers the rows of an optimizer's step from its parameters and their states.
#pragma once

#include "row.h"

namespace opbuild {

// What Step in opbuild/optim/step.py hands over for one parameter group.
struct Gathering {
  Row* rows;        // one for each of `params`
  intptr_t cursor;  // into `states`, carried from one group to the next
  Object params, states;
  Object stepped, declined;  // lists that receive each parameter with a gradient, or else its index
  Object held;               // a list that keeps alive what the rows point to
  int32_t group;
  uint32_t options;
};

struct Parameter {
  Object param, grad, exp_avg, exp_avg_sq, master;
  Object state;  // null if there is none yet, or if its counter is not a plain int
  int64_t step;
};

// A tensor hashes in Python. States nearly always lie in the parameters' order, where none need be hashed.
inline Object state_of(Gathering& g, Object param, bool wanted) {
  intptr_t next = g.cursor;
  Object key, state;
  if (!py.PyDict_Next(g.states, &next, &key, &state) || key != param) {
    return wanted ? py.PyDict_GetItem(g.states, param) : nullptr;
  }
  g.cursor = next;
  return state;
}

// Another thread may drop an object whenever Python code runs, and while the kernel runs without the GIL.
inline Object hold(const Gathering& g, Object object) {
  return object && py.PyList_Append(g.held, object) == 0 ? object : nullptr;
}

// Leaves `grad` null for a parameter that takes no step. False if Python raised.
inline bool look_up(Gathering& g, Parameter& p) {
  const Object grad = py.PyObject_GetAttr(p.param, py.grad);
  if (!grad) return false;
  if (grad != py.none) p.grad = hold(g, grad);
  py.Py_DecRef(grad);
  const Object state = state_of(g, p.param, p.grad);
  const Object step = p.grad && state ? py.PyDict_GetItem(state, py.step) : nullptr;
  if (step && type_of(step) == py.int_type) {
    int overflow;
    const long long done = py.PyLong_AsLongLongAndOverflow(step, &overflow);
    if (done >= 0 && done < __INT64_MAX__) {
      p.step = done + 1;
      p.state = hold(g, state);
      p.exp_avg = hold(g, py.PyDict_GetItem(state, py.exp_avg));
      p.exp_avg_sq = hold(g, py.PyDict_GetItem(state, py.exp_avg_sq));
      if (g.options & kMaster) p.master = hold(g, py.PyDict_GetItem(state, py.master_param));
    }
  }
  return !py.PyErr_Occurred();
}

inline bool fill(Row& row, const Gathering& g, const Parameter& p) {
  if (!p.state) return false;
  if (p.master) {
    if (!fill(row, g.options, p.master, p.grad, p.exp_avg, p.exp_avg_sq, p.param)) return false;
  } else {
    if (!fill(row, g.options & ~kMaster, p.param, p.grad, p.exp_avg, p.exp_avg_sq, nullptr)) return false;
    if (g.options & kMaster && param_dtype(row.format) != kFloat32) return false;
  }
  row.state = p.state;
  row.step = p.step;
  row.group = g.group;
  return row.device < 63;
}

// Returns the devices met: bit 0 for the CPU, bit n + 1 for cuda:n.
inline uint64_t collect(Gathering& g) {
  constexpr int kBatch = 16;
  uint64_t devices = 0;
  const int64_t total = py.PyList_Size(g.params);
  for (int64_t first = 0; first < total; first += kBatch) {
    const int count = total - first < kBatch ? int(total - first) : kBatch;
    Parameter batch[kBatch] = {};
    Object tensors[3 * kBatch];
    for (int k = 0; k < count; ++k) tensors[k] = batch[k].param = py.PyList_GetItem(g.params, first + k);
    prefetch_tensors(tensors, count);
    for (int k = 0; k < count; ++k) {
      if (!look_up(g, batch[k])) return 0;
      tensors[3 * k] = batch[k].grad;
      tensors[3 * k + 1] = batch[k].exp_avg;
      tensors[3 * k + 2] = batch[k].exp_avg_sq;
    }
    prefetch_tensors(tensors, 3 * count);
    for (int k = 0; k < count; ++k) {
      if (!batch[k].grad) continue;
      Row& row = g.rows[first + k];
      if (fill(row, g, batch[k])) {
        devices |= uint64_t{1} << (row.device + 1);
        if (py.PyList_Append(g.stepped, batch[k].param) != 0) return 0;
        continue;
      }
      row = {};
      const Object index = py.PyLong_FromLongLong(first + k);
      const bool listed = index && py.PyList_Append(g.declined, index) == 0;
      py.Py_DecRef(index);
      if (!listed) return 0;
    }
  }
  return devices;
}

// Writes each collected row's step to its state.
inline void count_steps(const Row* rows, int64_t count) {
  for (int64_t i = 0; i < count; ++i) {
    if (!rows[i].state) continue;
    const Object step = py.PyLong_FromLongLong(rows[i].step);
    if (!step) return;
    py.PyDict_SetItem(Object(rows[i].state), py.step, step);
    py.Py_DecRef(step);
  }
}

}  // namespace opbuild
