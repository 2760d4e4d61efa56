// What the libraries use of CPython and of torch. opbuild/optim/kernels/python_api.py fills it in, by name.
#pragma once

#include "../common/imports.h"

// CPython's own tags for its structures, so that a test can compare prototypes with Python.h.
struct _object;
struct _typeobject;
struct _ts;

namespace opbuild {

using Object = _object*;

// DLPack's DLTensor, as version 1 of that standard lays it out.
struct DlTensor {
  char* data;
  int32_t device_type, device_id;
  int32_t ndim;
  uint8_t type_code, type_bits;
  uint16_t type_lanes;
  const int64_t *shape, *strides;
  uint64_t byte_offset;
};

// All are part of CPython's stable ABI.
#define OPBUILD_PYTHON_FUNCTIONS(X)                        \
  X(intptr_t, PyList_Size, Object)                         \
  X(Object, PyList_GetItem, Object, intptr_t)              \
  X(int, PyList_Append, Object, Object)                    \
  X(Object, PyTuple_GetItem, Object, intptr_t)             \
  X(intptr_t, PyTuple_Size, Object)                        \
  X(char*, PyBytes_AsString, Object)                       \
  X(Object, PyDict_GetItemWithError, Object, Object)       \
  X(int, PyDict_Next, Object, intptr_t*, Object*, Object*) \
  X(Object, PyObject_GetItem, Object, Object)              \
  X(int, PyObject_SetItem, Object, Object, Object)         \
  X(Object, PyObject_GetAttr, Object, Object)              \
  X(int, PyObject_RichCompareBool, Object, Object, int)    \
  X(int, PyType_IsSubtype, _typeobject*, _typeobject*)     \
  X(long long, PyLong_AsLongLong, Object)                  \
  X(long long, PyLong_AsLongLongAndOverflow, Object, int*) \
  X(Object, PyLong_FromLongLong, long long)                \
  X(double, PyFloat_AsDouble, Object)                      \
  X(void, Py_DecRef, Object)                               \
  X(Object, PyErr_Occurred, void)                          \
  X(void, PyErr_Clear, void)                               \
  X(_ts*, PyEval_SaveThread, void)                         \
  X(void, PyEval_RestoreThread, _ts*)                      \
  X(Object, PyObject_CallFunctionObjArgs, Object, ...)     \
  X(void*, PyCapsule_GetPointer, Object, const char*)

// Five functions, None, five types, and the interned names of attributes and of state keys.
#define OPBUILD_PYTHON_OBJECTS(X) \
  X(to_dlpack)                    \
  X(end_of_storage)               \
  X(is_neg)                       \
  X(get_num_threads)              \
  X(kind_of_type)                 \
  X(none)                         \
  X(tensor_type)                  \
  X(parameter_type)               \
  X(list_type)                    \
  X(dict_type)                    \
  X(int_type)                     \
  X(grad)                         \
  X(_local_tensor)                \
  X(_spec)                        \
  X(mesh)                         \
  X(placements)                   \
  X(step)                         \
  X(exp_avg)                      \
  X(exp_avg_sq)                   \
  X(moment_codes)                 \
  X(moment_scales)                \
  X(code_version)                 \
  X(block_order)                  \
  X(block_cuts)                   \
  X(master_param)

// Where objects keep things. All but the first are 0 if Python has not found them.
#define OPBUILD_PYTHON_PLACES(X)                                                      \
  X(type_word)    /* which word of any object points to its type */                   \
  X(impl_word)    /* which word of a tensor object points to its C++ part */          \
  X(negation_bit) /* which bit of that part says that the tensor is lazily negated */ \
  X(storage_word) /* which word of that part points to its storage */                 \
  X(address_word) /* which words of the storage give its memory */                    \
  X(size_word)

#define OPBUILD_OBJECT_POINTER(name) Object name;
#define OPBUILD_PLACE(name) intptr_t name;

struct PythonApi {
  OPBUILD_PYTHON_FUNCTIONS(OPBUILD_FUNCTION_POINTER)
  OPBUILD_PYTHON_OBJECTS(OPBUILD_OBJECT_POINTER)
  OPBUILD_PYTHON_PLACES(OPBUILD_PLACE)
  int (*describe)(Object tensor, DlTensor* out);  // from torch's DLPack exchange table; null in older torch
};

static PythonApi py;

// A new reference, which is given back at the end of the scope. It is null if the call that made it raised.
struct Owned {
  const Object object;

  explicit Owned(Object made) : object(made) {}
  Owned(const Owned&) = delete;
  ~Owned() { py.Py_DecRef(object); }
  operator Object() const { return object; }
};

// Calls a function of up to two arguments that returns an int or a bool. Gives -1 if it raised.
inline long long ask(Object function, Object first = nullptr, Object second = nullptr) {
  const Owned answer(py.PyObject_CallFunctionObjArgs(function, first, second, Object{}));
  return answer ? py.PyLong_AsLongLong(answer) : -1;
}

inline Object type_of(Object object) { return reinterpret_cast<const Object*>(object)[py.type_word]; }

}  // namespace opbuild
