"""Stands in for a board: TVM's stock RPC server on loopback, which runs this CPU's code.

It prints its port. Unlike the stock one it outlives a session that crashes.
"""

import contextlib
import os
import socket
import sys

sys.modules["torch"] = None

from tvm.rpc import server  # noqa: E402

stock, folder = server._serving, os.getcwd()  # noqa: PTH109


def serve(connection, *rest):
    with connection, contextlib.suppress(RuntimeError):
        stock(connection, *rest)
    os.chdir(folder)


server._serving = serve
with socket.create_server(("127.0.0.1", 0)) as listener:
    print(listener.getsockname()[1], flush=True)
    server._listen_loop(listener, 0, sys.argv[1], None, None, None)
