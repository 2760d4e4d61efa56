// Reads torch tensors from Python objects, with neither Python's headers nor torch's.
#pragma once

#include "../abi.h"
#include "api.h"

namespace opbuild {

enum Kind { kOrdinary, kSharded, kUnknown };

// Python judges every subclass: see kind_of_type in opbuild/optim/kernels/tensors.py. kUnknown if that
// raised.
inline Kind kind_of(Object object) {
  if (!object) return kUnknown;
  const Object type = type_of(object);
  if (type == py.tensor_type || type == py.parameter_type) return kOrdinary;
  // The last answer: a type's address plus its kind, in one word so that threads may share it.
  static uintptr_t remembered;
  const uintptr_t last = __atomic_load_n(&remembered, __ATOMIC_RELAXED);
  if (last - uintptr_t(type) <= kUnknown) return Kind(last - uintptr_t(type));
  const long long kind = ask(py.kind_of_type, type);
  if (kind < 0) return kUnknown;
  __atomic_store_n(&remembered, uintptr_t(type) + kind, __ATOMIC_RELAXED);
  return Kind(kind);
}

inline bool is_tensor(Object object) {
  const Object type = type_of(object);
  return type == py.tensor_type || py.PyType_IsSubtype((_typeobject*)type, (_typeobject*)py.tensor_type);
}

// A tensor's C++ part.
inline const char* impl_of(Object tensor) {
  return reinterpret_cast<const char* const*>(tensor)[py.impl_word];
}

inline bool is_negated(Object tensor) {
  if (!py.impl_word || !py.negation_bit) return ask(py.is_neg, tensor) != 0;
  return impl_of(tensor)[py.negation_bit / 8] >> py.negation_bit % 8 & 1;
}

// The address just past the memory that the tensor's storage has now. 0 if Python raised.
inline uintptr_t end_of_storage(Object tensor) {
  if (!py.impl_word || !py.storage_word) {
    const long long end = ask(py.end_of_storage, tensor);
    return end < 0 ? 0 : end;
  }
  const uintptr_t* storage = reinterpret_cast<const uintptr_t* const*>(impl_of(tensor))[py.storage_word];
  return storage[py.address_word] + storage[py.size_word];
}

// Reading a tensor follows three pointers in a row, and the last step has pushed each out of the cache. This
// fetches them level by level, so that the misses of many tensors overlap. No result depends on it.
inline void prefetch_tensors(const Object* objects, int count) {
  using Words = const char* const*;
  constexpr int kMost = 96;
  Words impls[kMost];
  int found = 0;
  for (int k = 0; k < count; ++k) __builtin_prefetch(objects[k]);
  for (int k = 0; k < count && py.impl_word && found < kMost; ++k) {
    if (!is_tensor(objects[k])) continue;
    const char* impl = impl_of(objects[k]);
    for (int line = 0; line < 4; ++line) __builtin_prefetch(impl + 64 * line);
    impls[found++] = Words(impl);
  }
  // After its virtual table and reference counts come the storage and the autograd record.
  for (int k = 0; k < found; ++k) {
    __builtin_prefetch(impls[k][2] + 8 * py.address_word);
    __builtin_prefetch(impls[k][2] + 8 * py.size_word);
    __builtin_prefetch(impls[k][3]);
  }
}

// One tensor as DLPack describes it.
struct Tensor {
  DlTensor dl;
  char* data;
  int64_t numel;
  int32_t device;
  Dtype dtype;
  static constexpr int kMostDims = 8;
  int64_t own_shape[kMostDims], own_strides[kMostDims];

  // Four times slower than the exchange table. The capsule owns its shape, so that is copied.
  bool read_capsule(Object object) {
    const Object capsule = py.PyObject_CallFunctionObjArgs(py.to_dlpack, object, Object{});
    if (!capsule) return false;
    const auto* held = static_cast<const DlTensor*>(py.PyCapsule_GetPointer(capsule, "dltensor"));
    const bool usable = held && held->ndim <= kMostDims && (held->strides || held->ndim == 0);
    if (usable) {
      dl = *held;
      for (int d = 0; d < dl.ndim; ++d) own_shape[d] = dl.shape[d], own_strides[d] = dl.strides[d];
      dl.shape = own_shape;
      dl.strides = own_strides;
    }
    py.Py_DecRef(capsule);
    return usable;
  }

  // False for all that the general path in Python must judge, such as other dtypes, devices and layouts.
  // Also false if Python raised, and the exception then stands. As codes, a pair of bytes is one element.
  bool read(Object object, bool as_codes = false) {
    if (kind_of(object) != kOrdinary) return false;
    if (!(py.describe ? py.describe(object, &dl) == 0 : read_capsule(object))) {
      py.PyErr_Clear();
      return false;
    }
    constexpr int kDlCpu = 1, kDlCuda = 2, kDlPinned = 3, kDlUnsigned = 1, kDlFloat = 2, kDlBFloat = 4;
    if (dl.device_type != kDlCpu && dl.device_type != kDlCuda && dl.device_type != kDlPinned) return false;
    device = dl.device_type == kDlCuda ? dl.device_id : kCpu;
    dtype = dl.type_code == kDlFloat && dl.type_bits == 32    ? kFloat32
            : dl.type_code == kDlFloat && dl.type_bits == 16  ? kFloat16
            : dl.type_code == kDlBFloat && dl.type_bits == 16 ? kBFloat16
                                                              : kAbsent;
    const bool is_pairs =
        dl.type_code == kDlUnsigned && dl.type_bits == 8 && dl.ndim > 0 && dl.shape[dl.ndim - 1] == 2;
    if (as_codes ? !is_pairs : dtype == kAbsent) return false;
    numel = 1;
    for (int d = 0; d < dl.ndim - as_codes; ++d) numel *= dl.shape[d];
    data = nullptr;
    if (numel == 0) return true;  // as many shards are
    if (!dl.data || (dl.ndim > 0 && !dl.strides)) return false;
    data = dl.data + dl.byte_offset;
    // DLPack tells of neither a lazy negation nor memory that has been freed or shrunk. Only dense tensors
    // are taken, and those end here.
    const uintptr_t end = uintptr_t(data) + numel * width_of(dtype);
    return uintptr_t(data) % width_of(dtype) == 0 && !is_negated(object) && end <= end_of_storage(object);
  }

  // Whether some order of the dimensions covers the memory with no gap and no overlap.
  bool dense() const {
    for (int64_t covered = 1; covered < numel;) {
      int d = dl.ndim - 1;
      while (d >= 0 && (dl.shape[d] == 1 || dl.strides[d] != covered)) --d;
      if (d < 0) return false;
      covered *= dl.shape[d];
    }
    return true;
  }

  bool contiguous() const {
    int64_t covered = 1;
    for (int d = dl.ndim - 1; d >= 0 && numel > 0; covered *= dl.shape[d--]) {
      if (dl.shape[d] > 1 && dl.strides[d] != covered) return false;
    }
    return true;
  }

  bool laid_out_like(const Tensor& other) const {
    if (device != other.device || dl.ndim != other.dl.ndim) return false;
    for (int d = 0; d < dl.ndim; ++d) {
      if (dl.shape[d] != other.dl.shape[d]) return false;
      if (numel > 0 && dl.shape[d] > 1 && dl.strides[d] != other.dl.strides[d]) return false;
    }
    return true;
  }

  bool overlaps(const Tensor& other) const {
    return data < other.data + other.numel * width_of(other.dtype) &&
           other.data < data + numel * width_of(dtype);
  }
};

}  // namespace opbuild
