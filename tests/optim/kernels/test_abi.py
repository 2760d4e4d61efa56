"""The C side and the Python side describe the same structures, and the C side the same CPython as Python.h."""

import ctypes
import sysconfig

from opbuild.optim.kernels import abi
from tests import support

STRUCTURES = [kind for kind in vars(abi).values() if isinstance(kind, type) and issubclass(kind, ctypes.Structure)]
C_TYPES = {"d": "double", "f": "float", "i": "int32_t", "I": "uint32_t", "l": "int64_t", "L": "uint64_t"}
CONSTANTS = {
    **{"CPU": "kCpu", "OUT_OF_MEMORY": "kOutOfMemory", "DECLINED": "kDeclined", "ANY_FORMAT": "kAnyFormat"},
    **{"FLOAT32": "kFloat32", "BFLOAT16": "kBFloat16", "FLOAT16": "kFloat16", "ABSENT": "kAbsent"},
    **{"STOCHASTIC": "kStochastic", "MASTER": "kMaster", "CODES": "kCodes", "ANY_CODED_FORMAT": "kAnyCodedFormat"},
    **{"COUNT_ON_DEVICE": "kCountOnDevice", "PREPARED_BYTES": "sizeof(Prepared)"},
    **{"ORDINARY": "kOrdinary", "SHARDED": "kSharded", "UNKNOWN": "kUnknown"},
}


def compiles(folder, lines, *flags):
    source = ['#include "python/entries.cpp"', "#include <stddef.h>", "#include <type_traits>", *lines]
    (folder / "check.cpp").write_text("\n".join(source))
    command = ["-std=c++17", "-fsyntax-only", f"-I{support.ROOT}/csrc", *flags, folder / "check.cpp"]
    return support.run(support.need("g++"), *command).returncode == 0


def test_every_field_has_the_same_place_and_type_in_c(tmp_path):
    claims = [f"{c_name} == {getattr(abi, name)}" for name, c_name in CONSTANTS.items()]
    claims.append(f"make_format(kBFloat16, kFloat16, kFloat32, kAbsent) == {abi.make_format(1, 2, 0, 3)}")
    for structure in STRUCTURES:
        name = structure.__name__
        claims.append(f"sizeof({name}) == {ctypes.sizeof(structure)}")
        for place, (field, kind) in enumerate(structure._fields_):
            member = f"arrays.{field}" if structure is abi.Row and place < 5 else field
            claims.append(f"offsetof({name}, {member}) == {getattr(structure, field).offset}")
            found = f"decltype({name}{{}}.{member})"
            c_type = kind.__name__ if kind in STRUCTURES else C_TYPES.get(kind._type_)
            claims.append(f"std::is_same_v<{found}, {c_type}>" if c_type else f"std::is_pointer_v<{found}>")
    assert len(STRUCTURES) == 10
    assert compiles(tmp_path, [f"static_assert({claim});" for claim in claims])


def test_the_cpython_table_has_the_prototypes_of_python_h(tmp_path):
    check = [
        "#include <Python.h>",
        "#define CHECK(R, name, ...) static_assert(std::is_same_v<decltype(&::name), decltype(py.name)>, #name);",
        "OPBUILD_PYTHON_FUNCTIONS(CHECK)",
    ]
    assert compiles(tmp_path, check, f"-I{sysconfig.get_path('include')}", "-DPy_LIMITED_API=0x030A0000")
