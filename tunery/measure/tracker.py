"""Measurers on TVM's RPC tracker: what they say of themselves, and how workers read it.

The tracker believes anyone. So an entry is signed with the fleet's key, and holds no secret: the
key of a measurer's sessions is derived from the fleet's, on both sides.

The tracker is only a directory. Its own queue loses a device if it grants that to a worker which
has just given up, so workers connect to measurers directly and wait in their backlogs.
"""

import contextlib
import dataclasses
import hmac
import json
import socket
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from tunery.measure.messages import Address, DeviceInfo

# From tvm.rpc.base. A worker's own process never imports TVM.
MAGIC, UPDATE_INFO, SUMMARY = 0x2F271, 5, 6
TIMEOUT_SECONDS = 3
MAX_ANSWER_BYTES = 16 << 20
_INTEGER = struct.Struct("<i")


@dataclass(frozen=True)
class Entry:
    name: str
    instance: str  # new each time that the measurer starts
    machine: str
    host: str
    port: int
    device: DeviceInfo
    beat: int = 0

    def address(self, secret: str) -> Address:
        return Address(self.host, self.port, session_key(secret, self.instance))


def this_machine() -> str:
    """The same in all of a host's containers."""
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()


def session_key(secret: str, instance: str) -> str:
    return _signature(secret, f"session {instance}")


def _signature(secret: str, text: str) -> str:
    return hmac.new(secret.encode(), text.encode(), "sha256").hexdigest()


class Tracker:
    """A connection to it. Every failure is an OSError."""

    def __init__(self, address: tuple[str, int], secret: str) -> None:
        self._secret = secret
        self._socket = socket.create_connection(address, TIMEOUT_SECONDS)
        self._answers = self._socket.makefile("rb")

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as on_failure:
            on_failure.push(self)
            self._socket.sendall(_INTEGER.pack(MAGIC))
            if self._read(_INTEGER.size) != _INTEGER.pack(MAGIC):
                raise ConnectionError("it is not a TVM RPC tracker")
            on_failure.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._answers.close()
        self._socket.close()

    @property
    def own_host(self) -> str:
        """This machine's address on the tracker's network."""
        return str(self._socket.getsockname()[0])

    def announce(self, entry: Entry) -> None:
        """The tracker lists it for as long as this connection lasts."""
        text = json.dumps(dataclasses.asdict(entry))
        signed = {"entry": text, "signature": _signature(self._secret, text)}
        key = f"server:tunery-{entry.device.kind}"
        self._ask([UPDATE_INFO, {"key": key, "addr": [entry.host, entry.port], **signed}])

    def entries(self) -> list[Entry]:
        """After a cut link the old connection lingers beside the new, so the latest beat counts."""
        found = sorted(self._signed_entries(self._servers()), key=lambda entry: entry.beat)
        return list({entry.instance: entry for entry in found}.values())

    def strangers(self) -> int:
        """How many servers are listed that do not have this fleet's key."""
        servers = self._servers()
        return len(servers) - len(list(self._signed_entries(servers)))

    def _signed_entries(self, servers: list[dict[str, Any]]) -> Iterator[Entry]:
        for server in servers:
            text, signature = str(server.get("entry")), str(server.get("signature"))
            is_plain = (text + signature).isascii()
            if is_plain and hmac.compare_digest(signature, _signature(self._secret, text)):
                fields = json.loads(text)
                yield Entry(**fields | {"device": DeviceInfo.from_json(fields["device"])})

    def _servers(self) -> list[dict[str, Any]]:
        return list(self._ask([SUMMARY])[1]["server_info"])

    def _ask(self, request: list[Any]) -> Any:
        message = json.dumps(request).encode()
        self._socket.sendall(_INTEGER.pack(len(message)) + message)
        [length] = _INTEGER.unpack(self._read(_INTEGER.size))
        if not 0 < length <= MAX_ANSWER_BYTES:
            raise ConnectionError("its answer is garbled")
        return json.loads(self._read(length))

    def _read(self, length: int) -> bytes:
        if len(data := self._answers.read(length)) < length:
            raise ConnectionError("it closed the connection")
        return data
