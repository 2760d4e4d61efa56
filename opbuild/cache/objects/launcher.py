"""Wraps a compile command, as ccache does: `python -S launcher.py FOLDER COMMAND...`.

The launcher sends the command to the server in FOLDER, and then repeats the compiler's output and exit status. If the
server declines the command, the launcher runs the command itself. A server may also mend the command, and refer the
launcher to another server. A launcher starts for each source, so this module must import nothing slow.
"""

import _socket
import marshal
import os
import sys

SOCKET = "scratch/launcher.socket"


def _ask_the_server(folder: bytes, words: list[bytes], variables: dict[bytes, bytes]) -> object:
    """Return the server's answer, which server.py describes."""
    cwd = os.getcwdb()
    connection = _socket.socket(_socket.AF_UNIX)
    os.chdir(folder)  # a socket's whole path may not be longer than 108 bytes
    connection.connect(SOCKET)
    os.chdir(cwd)
    connection.sendall(marshal.dumps((cwd, words, variables)))
    connection.shutdown(_socket.SHUT_WR)
    return marshal.loads(b"".join(iter(lambda: connection.recv(1 << 16), b"")))


def main(folder: bytes, words: list[bytes], variables: dict[bytes, bytes]) -> int:
    try:
        answer = _ask_the_server(folder, words, variables)
    except (OSError, EOFError) as error:
        sys.stderr.write(f"opbuild: the build that serves {os.fsdecode(folder)} gave no answer: {error}\n")
        return 1
    if isinstance(answer, list):
        return main(*answer)
    if isinstance(answer, tuple):
        status, output = answer
        sys.stderr.buffer.write(output)
        return int(status)
    import signal

    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # undo Python's SIG_IGN, which the command would inherit
        signal.signal(number, signal.SIG_DFL)
    named = {name: value for name, value in variables.items() if name}  # execve refuses an empty name
    os.execve("/bin/sh", [b"sh", b"-c", b'exec "$@"', b"sh", *words], named)  # the shell reports a missing program


if __name__ == "__main__":
    sys.exit(main(os.fsencode(sys.argv[1]), list(map(os.fsencode, sys.argv[2:])), dict(os.environb)))
