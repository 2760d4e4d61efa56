"""Runs in the child of a `children.Python`: reads calls from stdin, and writes each result to a pipe."""

from __future__ import annotations

import os
import pickle
import signal
import sys
import threading
import time
from typing import BinaryIO

from opbuild.errors import OpBuildError

ANSWERS = 3  # the file descriptor of the pipe for results
LENGTH_BYTES = 8  # each result is sent as its length, in this many bytes, followed by its pickle


def _end_as_an_orphan(own_folder: str) -> None:
    import shutil

    os.killpg(0, signal.SIGTERM)
    for _ in range(50):  # retry, because the compilers may still write files while they exit
        shutil.rmtree(own_folder, ignore_errors=True)
        if not os.path.exists(own_folder):
            break
        time.sleep(0.1)
    os._exit(1)


def _watch(parent: int, own_folder: str) -> None:
    """Poll until the parent dies, then clean up. EOF on stdin may never come: the parent's forks may hold the pipe."""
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
    signal.signal(signal.SIGTERM, lambda *_: None)  # survive our own killpg, to clean up after the children
    threading.Thread(target=_watch, args=(parent, own_folder), daemon=True).start()
    os.set_inheritable(ANSWERS, False)
    with open(os.dup(0), "rb") as calls, open(ANSWERS, "wb") as answers, open(os.devnull) as nothing:
        os.dup2(nothing.fileno(), 0)  # otherwise a function that reads stdin would consume the next call
        try:
            _answer_calls(calls, answers)
        except (EOFError, BrokenPipeError):
            time.sleep(1)  # the parent may be dying, and `_watch` then cleans up
            raise
