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

import platformdirs

from tunery.errors import InvalidError, TuneryError
from tunery.lean import use_runtime_only

KEY_VARIABLE = "TUNERY_MEASURER_KEY"
# TVM's handshake splits at spaces. A short key could be guessed.
KEY_PATTERN = r"[!-~]{16,200}"


def main(arguments: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(
        "tunery measurer", description="Check and time kernels on this machine's NVIDIA GPU."
    )
    parser.add_argument(
        "--host", default="127.0.0.1", help=f"any but loopback needs {KEY_VARIABLE}"
    )
    parser.add_argument("--port", type=int, default=0, help="default: a free one")
    parser.add_argument("--flush-l2", action="store_true", help="time each run with a cold cache")
    options = parser.parse_args(arguments)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with contextlib.suppress(KeyboardInterrupt):
            _serve(options.host.strip(), options.port, options.flush_l2)
    except TuneryError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2 if isinstance(error, InvalidError) else 1
    return 0


def _serve(host: str, port: int, flush_l2: bool) -> None:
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
    from tunery.workers.measurers.cuda import CudaDevice
    from tunery.workers.messages import Address

    device = CudaDevice(flush_l2)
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
