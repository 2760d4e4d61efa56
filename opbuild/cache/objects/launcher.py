"""Runs in front of each of ninja's commands, as ccache would.

It hands the command to the build's own process, through a socket in the working directory, and exits as that says. It
runs once for each source, so it imports nothing that takes time.
"""

import _socket
import sys

SOCKET = "scratch/launcher.socket"
SUCCESS = b"0"

if __name__ == "__main__":
    connection = _socket.socket(_socket.AF_UNIX)
    connection.connect(SOCKET)
    connection.sendall("\0".join(sys.argv[1:]).encode(sys.getfilesystemencoding(), "surrogateescape"))
    connection.shutdown(_socket.SHUT_WR)
    sys.exit(connection.recv(1) != SUCCESS)
