"""Wraps a compile command, as ccache does: `python -S launcher.py FOLDER COMMAND...`.

The launcher sends the command to the server in FOLDER, and then repeats the compiler's output and exit status. If the
server declines the command, the launcher runs the command unchanged. A launcher starts for each source, so this module
must import nothing slow.
"""

import _socket
import marshal
import os
import sys

SOCKET = "scratch/launcher.socket"


def _ask_the_server(folder: str, words: list[str]) -> object:
    """Return the status and the output of the command, or None if the server declines the command."""
    cwd = os.getcwdb()
    connection = _socket.socket(_socket.AF_UNIX)
    os.chdir(folder)  # a socket's whole path may not be longer than 108 bytes
    connection.connect(SOCKET)
    os.chdir(cwd)
    connection.sendall(marshal.dumps((cwd, list(map(os.fsencode, words)), dict(os.environb))))
    connection.shutdown(_socket.SHUT_WR)
    return marshal.loads(b"".join(iter(lambda: connection.recv(1 << 16), b"")))


def main(folder: str, *words: str) -> int:
    try:
        answer = _ask_the_server(folder, list(words))
    except (OSError, EOFError) as error:
        sys.stderr.write(f"opbuild: the build that serves {folder} gave no answer: {error}\n")
        return 1
    if isinstance(answer, tuple):
        status, output = answer
        sys.stderr.buffer.write(output)
        return int(status)
    import signal

    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # undo Python's SIG_IGN, which the command would inherit
        signal.signal(number, signal.SIG_DFL)
    os.execv("/bin/sh", ["sh", "-c", 'exec "$@"', "sh", *words])  # the shell reports a missing program


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
