// Gathers the rows of an optimizer's step from its parameters and their states.
#pragma once

#include "coded_row.h"
#include "row.h"
#include "shards.h"

namespace opbuild {

// A tensor hashes in Python. States nearly always lie in the parameters' order, where none need be hashed.
inline Object state_of(Gathering& g, Object param, bool wanted) {
  intptr_t next = g.cursor;
  Object key, state;
  if (!py.PyDict_Next(g.states, &next, &key, &state) || key != param) {
    return wanted ? py.PyDict_GetItemWithError(g.states, param) : nullptr;
  }
  g.cursor = next;
  return state;
}

// Leaves the gradient null for a parameter that takes no step. False if Python raised.
inline bool find_gradient_and_state(Gathering& g, Parameter& p) {
  const Object grad = py.PyObject_GetAttr(p.object, py.grad);
  if (!grad) return false;
  if (grad == py.none) {
    py.Py_DecRef(grad);
  } else if (!(p.parts[kGradient] = hold(g, grad))) {
    return false;
  }
  const Object state = state_of(g, p.object, p.parts[kGradient]);
  if (state && p.parts[kGradient] && py.PyList_Append(g.held, state) == 0) p.state = state;
  return !py.PyErr_Occurred();
}

inline bool read_state(const Gathering& g, Parameter& p) {
  if (p.state && type_of(p.state) != py.dict_type) p.state = nullptr;
  if (!p.state) return true;
  p.parts[kStepCount] = entry_of(g, p.state, py.step);
  if (kTakesCodes && (p.has_codes = py.PyDict_GetItemWithError(p.state, py.moment_codes))) {
    read_codes(g, p);
  } else {
    p.parts[kFirstMoment] = entry_of(g, p.state, py.exp_avg);
    p.parts[kSecondMoment] = entry_of(g, p.state, py.exp_avg_sq);
  }
  if (g.options & kMaster) p.parts[kMasterWeight] = entry_of(g, p.state, py.master_param);
  return !py.PyErr_Occurred();
}

// False unless the counter lies on the row's GPU, or may lie on the host and is a whole number of the
// optimizer's own kind.
inline bool fill_counter(Row& row, const Gathering& g, const Parameter& p) {
  const Object step = p.parts[kStepCount];
  Tensor t;
  const bool is_int = step && type_of(step) == py.int_type;
  if (!is_int && (!t.read(step) || t.numel != 1 || t.dtype != kFloat32)) return false;
  if (!is_int && t.device != kCpu) {
    row.counter = t.data, row.step = kCountOnDevice;
    return t.device == row.device;
  }
  if (is_int == bool(g.tensor_counters) || (g.needs_counts_on_device && row.device != kCpu)) return false;
  int64_t done;
  if (g.tensor_counters) {
    const float value = *reinterpret_cast<const float*>(t.data);
    if (!(value >= 0 && value < 0x1p62f) || float(done = int64_t(value)) != value) return false;
    row.counter = t.data;
  } else {
    int overflow;
    done = py.PyLong_AsLongLongAndOverflow(step, &overflow);
    if (done < 0 || done == __INT64_MAX__) return false;
    row.counter = p.state;
  }
  row.step = done + 1;
  return true;
}

inline bool fill(Row& row, const Gathering& g, const Parameter& p) {
  if (!p.state || (p.has_codes && !g.takes_codes)) return false;
  const Object* t = p.parts;
  const Object master = t[kMasterWeight], updated = master ? master : t[kWeight],
               copy = master ? t[kWeight] : nullptr;
  const uint32_t options = master ? g.options : g.options & ~kMaster;
  const bool is_filled =
      kTakesCodes && p.has_codes
          ? fill_coded(row, options, updated, t[kGradient], t[kFirstMoment], t[kSecondMoment], copy,
                       g.offloaded)
          : fill(row, options, updated, t[kGradient], t[kFirstMoment], t[kSecondMoment], copy, g.offloaded);
  if (!is_filled || (g.options & kMaster && param_dtype(row.format) != kFloat32)) return false;
  row.group = g.group;
  row.bucket = p.bucket;
  return row.device < 63 && fill_counter(row, g, p);
}

// Fills the parameter's row, or else leaves it to Python. False if Python raised.
inline bool take_or_decline(Gathering& g, const Parameter& p, int64_t index) {
  Row& row = g.rows[g.first + index];
  if (fill(row, g, p)) {
    g.devices |= uint64_t{1} << (row.device + 1);
    g.cpu_elements += row.device == kCpu ? row.numel : 0;
    g.counts_on_device += row.step == kCountOnDevice;
    return py.PyList_Append(g.stepped, p.object) == 0;
  }
  row = {};
  const Owned number(py.PyErr_Occurred() ? nullptr : py.PyLong_FromLongLong(index));
  return number && py.PyList_Append(g.declined, number) == 0;
}

// Goes through a batch of parameters level by level, fetching for each level what the next will read.
// Returns early if Python raised.
inline void collect(Gathering& g) {
  constexpr int kBatch = 16;
  Shards shards(g);
  const int64_t total = py.PyList_Size(g.params);
  for (int64_t first = 0; first < total; first += kBatch) {
    const int count = total - first < kBatch ? int(total - first) : kBatch;
    Parameter batch[kBatch] = {};
    Object tensors[kRoles * kBatch];
    const auto prefetch_parts = [&](int first_role) {
      int listed = 0;
      for (int k = 0; k < count; ++k) {
        for (int role = first_role; role < kStepCount + g.tensor_counters; ++role) {
          if (batch[k].parts[role]) tensors[listed++] = batch[k].parts[role];
        }
      }
      prefetch_tensors(tensors, listed);
    };

    for (int k = 0; k < count; ++k)
      batch[k].object = batch[k].parts[kWeight] = py.PyList_GetItem(g.params, first + k);
    prefetch_parts(kWeight);
    for (int k = 0; k < count; ++k) {
      if (!find_gradient_and_state(g, batch[k])) return;
    }
    for (int k = 0; k < count; ++k) {
      if (!read_state(g, batch[k])) return;
    }
    prefetch_parts(kGradient);
    bool has_shards = false;
    for (int k = 0; k < count; ++k) {
      Parameter& p = batch[k];
      if (p.state && kind_of(p.object) == kSharded) {
        has_shards = true;
        if (!shards.unwrap(p, g.first + first + k)) p.state = nullptr;
      }
      if (py.PyErr_Occurred()) return;
    }
    if (has_shards) prefetch_parts(kWeight);
    for (int k = 0; k < count; ++k) {
      if (batch[k].parts[kGradient] && !take_or_decline(g, batch[k], first + k)) return;
    }
  }
}

}  // namespace opbuild
