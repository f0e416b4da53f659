"""The embedded deployment's measurer: this machine's CPU, reached over RPC on loopback."""

import secrets
from functools import cached_property
from pathlib import Path
from typing import Any

from tunery.errors import TuneryError
from tunery.workers.messages import Address, DeviceInfo, Verdict
from tunery.workers.processes import Child, ChildError, WarmParent

_CLIENT = "tunery.workers.measurers.rpc_client"

# The measurer limits each kernel's time itself. This is for a measurer that has stopped answering.
RUNS_PER_CALL = 64
TRANSFER_SECONDS = 120


class MeasurerError(TuneryError):
    """The measurer failed, for a reason that is not a verdict on one kernel."""


class LocalMeasurer:
    def __init__(self, parent: WarmParent, threads: int) -> None:
        self._threads = threads
        self._server = Child(parent)
        self._client = Child(parent)
        self._address: Address | None = None

    @cached_property
    def device(self) -> DeviceInfo:
        device: DeviceInfo = self._call("describe", limit=0)
        return device

    def check(self, cases: Path, limit: float, binary: bytes) -> Verdict:
        verdict: Verdict = self._call("check", cases, limit, binary, limit=limit)
        return verdict

    def measure(self, cases: Path, limit: float, binary: bytes, pacer: bytes | None) -> Verdict:
        verdict: Verdict = self._call("measure", cases, limit, binary, pacer, limit=limit)
        return verdict

    def race(self, cases: Path, limit: float, seconds: float, binaries: list[bytes]) -> list[float]:
        return list(self._call("race", cases, limit, seconds, binaries, limit=limit))

    def _call(self, function: str, *arguments: object, limit: float) -> Any:
        """Make a call, and once more on a fresh measurer if that fails."""
        try:
            return self._attempt(function, arguments, limit)
        except ChildError:
            try:
                return self._attempt(function, arguments, limit)
            except ChildError as error:
                raise MeasurerError(f"the CPU measurer failed: {error}") from None

    def _attempt(self, function: str, arguments: tuple[object, ...], limit: float) -> Any:
        try:
            self._address = self._address or self._start()
            timeout = TRANSFER_SECONDS + RUNS_PER_CALL * limit
            name = f"{_CLIENT}:{function}"
            return self._client.call(name, self._address, *arguments, timeout=timeout)
        except BaseException:
            # A kernel may still be running, and would spoil the next timing.
            self._address = None
            self._client.close()
            self._server.close()
            raise

    def _start(self) -> Address:
        # Whoever reaches an RPC server can run code as its user, even on loopback.
        key = secrets.token_hex(16)
        start = "tunery.workers.measurers.cpu:start"
        port = self._server.call(start, key, self._threads, timeout=TRANSFER_SECONDS)
        return Address("127.0.0.1", port, key)
