// Finds this rank's shards of a DTensor parameter, of its gradient and of its state.
#pragma once

#include "gathering.h"

namespace opbuild {

// The twin of `local` in opbuild/optim/sharding.py, which owns the rules. It takes only DTensors that are
// all placed alike. Nothing is remembered from one step to the next, so no change can go unnoticed.
class Shards {
 public:
  explicit Shards(const Gathering& g) : g_(g) {}

  // Puts its shard in the place of each tensor, and finds the bucket. False if Python must judge, or raised.
  bool unwrap(Parameter& p, int64_t row) {
    const Owned own_spec(py.PyObject_GetAttr(p.object, py._spec));
    const Placing* placing = own_spec ? placing_of(own_spec, p.object, row) : nullptr;
    if (!placing || placing->bucket < 0) return false;
    p.bucket = placing->bucket;
    for (int role = kWeight; role <= kMasterWeight; ++role) {
      Object& tensor = p.parts[role];
      if (!tensor) continue;
      if (role != kWeight) {
        if (kind_of(tensor) != kSharded) return false;
        const Owned spec(py.PyObject_GetAttr(tensor, py._spec));
        if (!spec || (spec.object != own_spec.object && !matches(spec, *placing))) return false;
      }
      tensor = hold(g_, py.PyObject_GetAttr(tensor, py._local_tensor));
      if (!tensor) return false;
    }
    return true;
  }

 private:
  struct Placing {
    Object mesh, placements;
    int32_t bucket;
  };

  static bool attribute_is(Object spec, Object name, Object expected) {
    constexpr int kEqual = 2;  // Py_EQ
    const Owned found(py.PyObject_GetAttr(spec, name));
    return found && py.PyObject_RichCompareBool(found, expected, kEqual) == 1;
  }

  static bool matches(Object spec, const Placing& placing) {
    return attribute_is(spec, py.mesh, placing.mesh) && attribute_is(spec, py.placements, placing.placements);
  }

  // A model has only a few ways of placing its parameters, so Python is asked about each only once.
  const Placing* placing_of(Object spec, Object param, int64_t row) {
    for (int k = 0; k < known_; ++k) {
      if (matches(spec, placings_[k])) return &placings_[k];
      if (py.PyErr_Occurred()) return nullptr;
    }
    const Object mesh = hold(g_, py.PyObject_GetAttr(spec, py.mesh));
    const Object placements = mesh ? hold(g_, py.PyObject_GetAttr(spec, py.placements)) : nullptr;
    const Owned number(placements ? py.PyLong_FromLongLong(row) : nullptr);
    if (!number) return nullptr;
    if (known_ < kMost) ++known_;
    return &(placings_[known_ - 1] = {mesh, placements, int32_t(ask(g_.bucket_of, param, number))});
  }

  static constexpr int kMost = 8;
  const Gathering& g_;
  Placing placings_[kMost];
  int known_ = 0;
};

}  // namespace opbuild
