"""Runs as a `children.Python`: reads calls from its input, and writes each result to a pipe."""

from __future__ import annotations

import os
import pickle
import signal
import sys
import threading
import time
from typing import BinaryIO

from opbuild.errors import OpBuildError

ANSWERS = 3  # the file descriptor of that pipe
LENGTH_BYTES = 8  # each result is a pickle, after its length


def _end_as_an_orphan(own_folder: str) -> None:
    import shutil

    os.killpg(0, signal.SIGTERM)
    for _ in range(50):  # the compilers may write a little more before they end
        shutil.rmtree(own_folder, ignore_errors=True)
        if not os.path.exists(own_folder):
            break
        time.sleep(0.1)
    os._exit(1)


def _watch(parent: int, own_folder: str) -> None:
    """Clean up once the parent has died. The end of the input would not tell, as its forks may hold that pipe open."""
    while os.getppid() == parent:
        time.sleep(0.1)
    _end_as_an_orphan(own_folder)


def _answer_calls(calls: BinaryIO, answers: BinaryIO) -> None:
    while True:
        function, arguments, named = pickle.load(calls)
        try:
            result = function(*arguments, **named)
        except OpBuildError as error:
            result = error
        sys.stdout.flush()
        sys.stderr.flush()
        data = pickle.dumps(result)
        answers.write(len(data).to_bytes(LENGTH_BYTES, "little") + data)
        answers.flush()


def serve(parent: int, own_folder: str) -> None:
    if own_folder:
        os.chdir(own_folder)
    signal.signal(signal.SIGTERM, lambda *_: None)  # this process outlives its own children, to clean up after them
    threading.Thread(target=_watch, args=(parent, own_folder), daemon=True).start()
    os.set_inheritable(ANSWERS, False)
    with open(os.dup(0), "rb") as calls, open(ANSWERS, "wb") as answers, open(os.devnull) as nothing:
        os.dup2(nothing.fileno(), 0)  # or code that reads its input would take the next call
        try:
            _answer_calls(calls, answers)
        except (EOFError, BrokenPipeError):
            time.sleep(1)  # the parent may be dying, and `_watch` then cleans up
            raise
