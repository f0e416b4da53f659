"""`tunery measurer`. As `python -m tunery.measurer` it needs none of the service's packages."""

import argparse
import contextlib
import ipaddress
import logging
import os
import re
import secrets
import signal
import socket
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import platformdirs

from tunery.errors import InvalidError, TuneryError, brief
from tunery.hexagon.toolkit import ASSUMED_VERSION, VERSIONS
from tunery.lean import use_runtime_only

if TYPE_CHECKING:
    from tunery.workers.measurers.bench import Device

KEY_VARIABLE = "TUNERY_MEASURER_KEY"
# TVM's handshake splits at spaces. A short key could be guessed.
KEY_PATTERN = r"[!-~]{16,200}"


def main(arguments: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(
        "tunery measurer", description="Check and time kernels on a GPU or a Hexagon board."
    )
    parser.add_argument("--gpu", type=str.lower, choices=("cuda", "rocm"), help="default: either")
    parser.add_argument("--board", metavar="HOST:PORT", help="a Hexagon board's TVM RPC server")
    parser.add_argument("--board-key", default="", help="that server's key")
    parser.add_argument("--board-model", help="the name under which its records are kept")
    parser.add_argument("--hexagon", type=str.lower, choices=VERSIONS, default=ASSUMED_VERSION)
    parser.add_argument(
        "--host", default="127.0.0.1", help=f"any but loopback needs {KEY_VARIABLE}"
    )
    parser.add_argument("--port", type=int, default=0, help="default: a free one")
    parser.add_argument("--flush-l2", action="store_true", help="time each run with a cold cache")
    options = parser.parse_args(arguments)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with contextlib.suppress(KeyboardInterrupt):
            _serve(options.host.strip(), options.port, options)
    except TuneryError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2 if isinstance(error, InvalidError) else 1
    return 0


def _open_device(options: argparse.Namespace) -> "Device":
    from tunery.workers.measurers.board import BoardDevice
    from tunery.workers.measurers.cuda import CudaDevice
    from tunery.workers.measurers.rocm import RocmDevice
    from tunery.workers.messages import Address

    if options.board is not None:
        if options.gpu or options.flush_l2:
            raise InvalidError("it does not go with --gpu or --flush-l2", "--board")
        match = re.fullmatch(r"([\w.-]+):(\d{1,5})", options.board.strip(), re.ASCII)
        if not match or int(match[2]) > 65535:
            raise InvalidError(f"{brief(options.board)} is not of the form host:port", "--board")
        address = Address(match[1], int(match[2]), options.board_key)
        return BoardDevice(address, options.hexagon, options.board_model)
    causes = []
    for kind, device in (("cuda", CudaDevice), ("rocm", RocmDevice)):
        if options.gpu in (None, kind):
            try:
                return device(options.flush_l2)
            except TuneryError as absent:
                causes.append(str(absent))
    raise TuneryError("; ".join(causes))


def _serve(host: str, port: int, options: argparse.Namespace) -> None:
    key = os.environ.get(KEY_VARIABLE, "").strip()
    if key and not re.fullmatch(KEY_PATTERN, key):
        raise InvalidError("give 16 to 200 ASCII characters, with no space", KEY_VARIABLE)
    try:
        resolved = ipaddress.ip_address(socket.gethostbyname(host or "0.0.0.0"))
    except (OSError, UnicodeError) as error:
        raise InvalidError(f"not an IPv4 address or a known name: {error}", "--host") from None
    if not key and not resolved.is_loopback:
        raise InvalidError(
            f"set {KEY_VARIABLE} to serve on {host}: whoever reaches a measurer can run code here",
            "--host",
        )
    use_runtime_only()
    from tunery.workers.measurers import directory, service
    from tunery.workers.messages import Address

    device = _open_device(options)
    home = Path(os.environ.get("TUNERY_HOME") or platformdirs.user_data_path("tunery")).expanduser()
    with contextlib.ExitStack() as stack:
        try:
            listener = stack.enter_context(socket.create_server((str(resolved), port)))
            local = "127.0.0.1" if resolved.is_unspecified else str(resolved)
            address = Address(local, listener.getsockname()[1], key or secrets.token_hex(16))
            stack.enter_context(directory.announcing(home, address))
        except (OSError, OverflowError) as error:
            raise TuneryError(f"cannot serve on {host} port {port}: {error}") from None
        logging.basicConfig(format="%(message)s")
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="tunery-")))
        print(f"Measuring on {device.describe().model}, at {host}:{address.port}", file=sys.stderr)
        service.serve(device, listener, address.key, folder)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
