"""Compares one small step of every kernel in a library with values that are computed here, in plain Python.

The comparison catches a wrong binary, an old driver, and inexact arithmetic from a compiler wrapper's extra flags.
"""

from __future__ import annotations

import bisect
import contextlib
import ctypes
import functools
import math
import struct
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager

from opbuild.base.diagnostics.problems import Kind, Problem
from opbuild.optim.kernels import abi, codes
from opbuild.optim.kernels.c_interface import AdamLibrary

# A context manager that copies bytes to the device, yields their address there, and copies them back on exit.
DeviceMemory = Callable[[bytearray], AbstractContextManager[int]]

_GROUP = abi.Group(lr=0.1, beta1=0.9, beta2=0.99, eps=1e-8, weight_decay=0.01, decoupled=True, bias_correction=True)
_GRAD_SCALE = 0.75
_LOSS_SCALE = 4.0


class _Scalars(ctypes.Structure):
    """The numbers that the check keeps in the device's memory, before the arrays."""

    _fields_ = (
        ("norm", abi.Norm),
        ("lr", ctypes.c_double),
        *((name, ctypes.c_float) for name in ("scale", "loss_scale", "count")),
    )


_ROLES = ("param", "grad", "exp_avg", "exp_avg_sq", "copy")
_DTYPE_NAMES = ("fp32", "bf16", "fp16")
_SUBNORMALS = (291 * 2.0**-149, 3 * 2.0**-133, 3 * 2.0**-24)  # a weight for each dtype, which must not flush to zero
# (weight, gradient, exp_avg, exp_avg_sq). A subnormal weight is the seventh case. The cases repeat along each array,
# and as seven is odd, every case reaches every SIMD lane.
_CASES = [(i / 9.7 - 0.3, 1.3 - i / 2.3, i / 5.3 - 0.7, i / 1.1 + 0.1) for i in range(6)]
_PERIOD = len(_CASES) + 1
_ELEMENTS = 49 * _PERIOD  # enough for an unaligned head, a whole warp of the widest vector loads, and a tail
_ROOM = 1536  # bytes for one array
_UNCOMMON_FORMAT = abi.make_format(abi.BFLOAT16, abi.FLOAT16, abi.FLOAT32)
_UNCOMMON_CODED_FORMAT = abi.make_format(abi.BFLOAT16, abi.FLOAT16, abi.CODES)
_CODES = ((-127, 255), (-70, 140), (-3, 90), (0, 16), (21, 200), (100, 33), (0, 0))  # each case's two codes
_SCALES = (90.0, 500.0)


@contextlib.contextmanager
def host_memory(data: bytearray) -> Iterator[int]:
    yield ctypes.addressof(ctypes.c_char.from_buffer(data))


def _f32(x: float) -> float:
    return ctypes.c_float(x).value


def _encode(x: float, dtype: int) -> bytes:
    """Return the bytes of `x` in this dtype, rounded to nearest."""
    if dtype != abi.BFLOAT16:
        return struct.pack("f" if dtype == abi.FLOAT32 else "e", x)
    (bits,) = struct.unpack("I", struct.pack("f", x))
    return struct.pack("H", (bits + 0x7FFF + (bits >> 16 & 1)) >> 16)


@functools.cache  # the formats share most of their values
def _stored(x: float, dtype: int) -> float:
    """Return `x` rounded to the nearest value of this dtype."""
    data = _encode(x, dtype)
    return float(struct.unpack("e", data)[0] if dtype == abi.FLOAT16 else struct.unpack("f", data.rjust(4, b"\0"))[0])


@functools.cache
def _first_step(p: float, g: float, m: float, v: float) -> tuple[float, float, float]:
    """Return the new weight and moments. Rounding each float64 result to fp32 gives exactly the fp32 result."""
    group, root = _GROUP, math.sqrt(1 - _GROUP.beta2)
    g = _f32(g * _GRAD_SCALE)
    m = _f32(_f32(m * _f32(group.beta1)) + _f32(g * _f32(1 - group.beta1)))
    v = _f32(_f32(v * _f32(group.beta2)) + _f32(_f32(g * _f32(1 - group.beta2)) * g))
    direction = _f32(m / _f32(_f32(math.sqrt(v)) + _f32(group.eps * root)))
    movement = _f32(direction * _f32(group.lr * root / (1 - group.beta1)))
    return _f32(p - _f32(movement + _f32(p * _f32(group.lr * group.weight_decay)))), m, v


class _Sample:
    """The input arrays for one format, appended to `memory`, and the values that one step should leave in them."""

    def __init__(self, form: int, memory: bytearray) -> None:
        self.format = form
        param, grad, moments, copy = abi.dtypes_of(form)
        weights, grads, *old_moments = zip(*_CASES, (_SUBNORMALS[param], 0.0, 0.0, 0.0), strict=True)
        p, g = tuple(_stored(x, param) for x in weights), tuple(_stored(x, grad) for x in grads)
        m, v = self._as_stored(old_moments, moments)
        new_p, new_m, new_v = zip(*map(_first_step, p, g, m, v), strict=True)
        self._new_moments = (new_m, new_v)
        self.squares = sum((x * _GRAD_SCALE) ** 2 for x in g) * (_ELEMENTS // _PERIOD)
        self.offsets: dict[str, int] = {}  # where each array starts in `memory`, by role
        self.expected: dict[str, tuple[int, tuple[float, ...]]] = {}  # the dtype and the new values, by role
        for role, dtype, before, after in zip(
            _ROLES, (param, grad, moments, moments, copy), (p, g, m, v, p), (new_p, g, new_m, new_v, new_p), strict=True
        ):
            if dtype == abi.ABSENT:  # there is no copy, or the moments are codes, which _CodedSample lays out
                continue
            if not role.startswith("exp_avg"):
                memory += bytes(abi.width_of(dtype))  # start one element late, as a view into a flat buffer does
            self._lay_out(memory, role, self._repeated(before, dtype))
            self.expected[role] = (dtype, after)

    def _as_stored(self, moments: list[tuple[float, ...]], dtype: int) -> list[tuple[float, ...]]:
        return [tuple(_stored(x, dtype) for x in values) for values in moments]

    def _lay_out(self, memory: bytearray, role: str, data: bytes) -> None:
        self.offsets[role] = len(memory)
        memory += data
        memory += bytes(-len(memory) % _ROOM)

    @staticmethod
    @functools.cache
    def _repeated(values: tuple[float, ...], dtype: int) -> bytes:
        return b"".join([_encode(x, dtype) for x in values]) * (_ELEMENTS // _PERIOD)

    def row(self, address: int, device: int) -> abi.Row:
        pointers = {role: address + offset for role, offset in self.offsets.items()}
        return abi.Row(**pointers, numel=_ELEMENTS, step=1, format=self.format, device=device)

    def wrong_array(self, memory: bytearray) -> str:
        """Return a description of the first array with wrong values after the step, or "" if all are right."""
        for role, (dtype, expected) in self.expected.items():
            offset = self.offsets[role]
            found = memory[offset : offset + _ELEMENTS * abi.width_of(dtype)]
            gets_noise = role == "param" or (role != "grad" and dtype == abi.BFLOAT16)
            if self.format & abi.STOCHASTIC and gets_noise:
                is_right = self._is_rounded_either_way(found, expected, dtype)
            else:
                is_right = found == self._repeated(expected, dtype)
            if not is_right:
                return f"{role} in {_DTYPE_NAMES[dtype]}, in format {self.format:#x}"
        return ""

    @staticmethod
    def _is_rounded_either_way(found: bytearray, expected: tuple[float, ...], dtype: int) -> bool:
        """Return whether each element is a 16-bit neighbour of its exact value, and the rounding varies."""
        halves = memoryview(found).cast("H")
        outcomes = [set(halves[case::_PERIOD]) for case in range(_PERIOD)]
        cut = [struct.unpack("H", _encode(x, dtype))[0] - (abs(_stored(x, dtype)) > abs(x)) for x in expected]
        are_neighbours = all(seen <= {below, below + 1} for seen, below in zip(outcomes, cut, strict=True))
        return are_neighbours and any(len(seen) == 2 for seen in outcomes)


class _CodedSample(_Sample):
    """A sample with 8-bit moments. Every block contains every case, so all blocks have the same scales."""

    def __init__(self, form: int, memory: bytearray) -> None:
        super().__init__(form, memory)
        words = b"".join(struct.pack("h", first << 8 | second) for first, second in _CODES)
        self._lay_out(memory, "exp_avg", words * (_ELEMENTS // _PERIOD))
        self._lay_out(memory, "exp_avg_sq", struct.pack("2f", *_SCALES) * codes.blocks_for(_ELEMENTS))

    def _as_stored(self, moments: list[tuple[float, ...]], dtype: int) -> list[tuple[float, ...]]:
        first = tuple(_f32(math.copysign(codes.of_exp_avg()[abs(code)], code) * _SCALES[0]) for code, _ in _CODES)
        return [first, tuple(_f32(codes.of_exp_avg_sq()[code] * _SCALES[1]) for _, code in _CODES)]

    def wrong_array(self, memory: bytearray) -> str:
        scales = [_f32(max(map(abs, values)) * _f32(1 / codes.TOP)) for values in self._new_moments]
        if not memory.startswith(struct.pack("2f", *scales) * codes.blocks_for(_ELEMENTS), self.offsets["exp_avg_sq"]):
            return f"moment_scales, in format {self.format:#x}"
        words = struct.unpack_from(f"{_ELEMENTS}h", memory, self.offsets["exp_avg"])
        for case, (m, v) in enumerate(zip(*self._new_moments, strict=True)):
            firsts = self._neighbours(codes.of_exp_avg(), abs(m) / scales[0], 0)
            seconds = self._neighbours(codes.of_exp_avg_sq(), v / scales[1], codes.LOWEST_SQUARE_CODE)
            right = {(-first if m < 0 else first) << 8 | second for first in firsts for second in seconds}
            if not right.issuperset(words[case::_PERIOD]):
                return f"moment_codes, in format {self.format:#x}"
        return super().wrong_array(memory)

    @staticmethod
    def _neighbours(meanings: tuple[float, ...], value: float, lowest: int) -> set[int]:
        """Return the codes just below and just above `value`, or the one code that equals `value`."""
        below, above = bisect.bisect(meanings, value * (1 + 1e-6)) - 1, bisect.bisect_left(meanings, value * (1 - 1e-6))
        return {max(below, lowest), max(above, lowest)}


def _is_coded(form: int) -> bool:
    return abi.dtypes_of(form)[2] == abi.CODES


def _step_from_the_devices_numbers(library: AdamLibrary, call: abi.Call, row: abi.Row, scalars: int) -> int:
    """Step one row with its count, rate and loss scale read from the `_Scalars` at this address on the GPU."""
    group = abi.Group.from_buffer_copy(_GROUP)
    group.lr, group.lr_at, group.lr_is_double = 0, scalars + _Scalars.lr.offset, True
    row.step, row.counter = abi.COUNT_ON_DEVICE, scalars + _Scalars.count.offset
    call.rows, call.groups, call.count = ctypes.addressof(row), ctypes.addressof(group), 1
    call.scale, call.scale_at = _GRAD_SCALE * _LOSS_SCALE, None
    call.loss_scale_at = scalars + _Scalars.loss_scale.offset
    status: int = library.step(call)
    return status


def check(
    library: AdamLibrary,
    device: int = abi.CPU,
    *,
    on_device: DeviceMemory = host_memory,
    session: int | None = None,
    stream: int = 0,
) -> Problem | None:
    """Run every kernel of the library, the norm included, and return a Problem if a result is wrong."""
    scalars = _Scalars(lr=_GROUP.lr, scale=_GRAD_SCALE, loss_scale=_LOSS_SCALE)
    memory = bytearray(bytes(scalars).ljust(_ROOM, b"\0"))
    formats = [*library.formats(), _UNCOMMON_FORMAT]
    if any(map(_is_coded, formats)):
        formats.append(_UNCOMMON_CODED_FORMAT)
    samples = [(_CodedSample if _is_coded(form) else _Sample)(form, memory) for form in formats]
    squares, count = sum(sample.squares for sample in samples), len(samples)
    if device != abi.CPU:
        samples.append(_Sample(_UNCOMMON_FORMAT, memory))
    scratch = len(memory)
    memory += bytes(8 * library.sum_slots)
    with on_device(memory) as address:
        rows = (abi.Row * len(samples))(*(sample.row(address, device) for sample in samples))
        call = abi.Call(ctypes.addressof(rows), ctypes.addressof(_GROUP), stream=stream, session=session)
        call.count, call.device, call.threads, call.scale = count, device, 1, _GRAD_SCALE
        library.check(library.norm(call, 0, math.inf, address + scratch, address + _Scalars.norm.offset), device)
        call.scale, call.scale_at = 1, address + _Scalars.scale.offset  # as with clipping
        library.check(library.step(call), device)
        if device != abi.CPU:
            call.prepared = address + scratch
            library.check(_step_from_the_devices_numbers(library, call, rows[count], address), device)
    for sample in samples:
        if array := sample.wrong_array(memory):
            return Problem(Kind.WRONG_VALUES, f"one step gives a wrong {array}")
    scalars = _Scalars.from_buffer_copy(memory)
    if device != abi.CPU and scalars.count != 1:
        return Problem(Kind.WRONG_VALUES, f"one step gives a count of {scalars.count:g}")
    found, expected = scalars.norm.norm**2, squares
    if not math.isclose(found, expected, rel_tol=1e-5):
        return Problem(Kind.WRONG_VALUES, f"the squares of the gradients add up to {found:g}, not {expected:g}")
    return None
