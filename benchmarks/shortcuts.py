"""Times a step with and without each shortcut that relies on torch's internals, to show that it earns its place.

python benchmarks/shortcuts.py
"""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable

import common
import step_work
import torch

import opbuild
from opbuild.optim.kernels import abi, c_interface, loading, python_api


def _stepper(count: int, size: int) -> Callable[[], object]:
    return step_work.stepper(opbuild.CPUAdam, step_work.tensors([(size,)] * count, torch.float32, torch.float32))


def peek(count: int, size: int) -> dict[str, Callable[[], object]]:
    """The gatherer looks into each tensor's C++ part, if it has been told which word of the object points there."""
    take_step, library = _stepper(count, size), loading.loaded("cpu_adam").handle
    imports = c_interface.declare(library, "python_imports", ctypes.POINTER(abi.Import))()
    slot = ctypes.c_ssize_t.from_address(next(each.slot for each in imports if each.name == b"impl_word"))

    def with_word(word: int) -> None:
        slot.value = word
        take_step()

    return {"with": functools.partial(with_word, python_api._impl_word()), "without": functools.partial(with_word, 0)}


def skipped_wrapper(count: int, size: int) -> dict[str, Callable[[], object]]:
    take_step = _stepper(count, size)
    wrapped = torch.optim.Optimizer.profile_hook_step(take_step.__wrapped__)
    return {"with": take_step, "without": functools.partial(wrapped, take_step.__self__)}


WORK = (
    ("peek, 448 of 8x768", peek, 448, 8 * 768, 10),
    ("peek, 2,000 of 257", peek, 2000, 257, 10),
    ("peek, 20,000 of 257", peek, 20_000, 257, 2),
    ("skipped wrapper, 1 of 65,536", skipped_wrapper, 1, 1 << 16, 100),
    ("skipped wrapper, 1 of 1M", skipped_wrapper, 1, 1 << 20, 20),
)


def main() -> None:
    rows = []
    for name, make, count, size, burst in WORK:
        with_it, without = map(common.summary, common.interleave(make(count, size), 61, burst).values())
        rows.append([name, common.cell(with_it), common.cell(without), f"{without['median'] / with_it['median']:.2f}x"])
    print(common.machine())
    common.print_table(["Shortcut and work, in ms", "With", "Without", "Gain"], rows)


if __name__ == "__main__":
    main()
