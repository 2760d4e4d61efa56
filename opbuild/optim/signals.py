"""Holds Python's signal handlers back during a step that cannot be one native call."""

from __future__ import annotations

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from types import FrameType


@contextlib.contextmanager
def held_back() -> Iterator[None]:
    """Delay Python's signal handlers, and so KeyboardInterrupt, until the end of the `with` block.

    Blocking the signals would not work: another thread would receive them, and Python would still run the handler here.
    """
    handlers: dict[int, Callable[[int, FrameType | None], object]] = {}
    if threading.current_thread() is threading.main_thread():  # only the main thread runs handlers
        handlers = {number: found for number in signal.valid_signals() if callable(found := signal.getsignal(number))}
    is_holding = True

    def hold(number: int, frame: FrameType | None) -> None:
        if is_holding:
            at_the_end.callback(handlers[number], number, frame)
        else:  # `hold` is still installed, because a handler raised while the handlers were being restored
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
