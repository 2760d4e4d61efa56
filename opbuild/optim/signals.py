"""Holds Python's signal handlers back during a step that cannot be one native call."""

from __future__ import annotations

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from types import FrameType


@contextlib.contextmanager
def held_back() -> Iterator[None]:
    """The handlers of the signals that arrive inside this run at its end. KeyboardInterrupt comes from one of them.

    Blocking the signals would not do: another thread would receive them, and Python would run the handler here.
    """
    handlers: dict[int, Callable[[int, FrameType | None], object]] = {}
    if threading.current_thread() is threading.main_thread():  # no other runs handlers
        handlers = {number: found for number in signal.valid_signals() if callable(found := signal.getsignal(number))}
    is_holding = True

    def hold(number: int, frame: FrameType | None) -> None:
        if is_holding:
            at_the_end.callback(handlers[number], number, frame)
        else:  # an exception from one restored handler has kept this one from being restored
            handlers[number](number, frame)

    with contextlib.ExitStack() as at_the_end:
        try:
            for number in handlers:
                signal.signal(number, hold)
            yield
        finally:
            is_holding = False
            for number, handler in handlers.items():
                if signal.getsignal(number) is hold:
                    signal.signal(number, handler)
