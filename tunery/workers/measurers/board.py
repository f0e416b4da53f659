"""A Hexagon board behind a TVM RPC server, as a measurer's device."""

import contextlib
import json
import secrets
from pathlib import Path
from typing import Any

import numpy as np
import tvm.rpc

from tunery.errors import TuneryError, summary_of
from tunery.workers.measurers.bench import Argument, Device
from tunery.workers.messages import Address, DeviceInfo
from tunery.workers.timing import WINDOW_SECONDS
from tunery.workloads.tensors import Array, TensorSpec

# Bounds what a hung kernel costs the board. A session ends after a few hundred calls anyway.
SESSION_SECONDS = 600


class BoardDevice(Device):
    """Raises TuneryError if the board does not answer. A binary's code is its shared library."""

    def __init__(self, address: Address, version: str, model: str | None) -> None:
        self._address = address
        self._connect()
        target = json.dumps({"kind": "hexagon", "mcpu": f"hexagon{version}"})
        self._info = DeviceInfo("hexagon", model or f"Hexagon {version} board", 1, target)

    def _connect(self) -> Any:
        try:
            return tvm.rpc.connect(*self._address, session_timeout=SESSION_SECONDS)
        except RuntimeError as error:
            host, port, _ = self._address
            raise TuneryError(f"no board answers at {host}:{port}: {summary_of(error)}") from None

    def describe(self) -> DeviceInfo:
        return self._info

    def start_session(self) -> None:
        self._session = self._connect()
        # The board's runtime gives the name `cpu` to the DSP's own memory.
        self._device = self._session.cpu()

    def argument(self, spec: TensorSpec) -> Argument:
        return _BoardArgument(spec, self._device)

    def load(self, library: Path, device_code: bytes) -> Any:
        # A name that the board has seen would load the library that it had then.
        name = f"tunery-{secrets.token_hex(8)}.so"
        self._session.upload(str(library), name)
        try:
            loader = self._session.get_function("tvm.hexagon.load_module")
        except AttributeError:
            loader = self._session.load_module
        try:
            return loader(name)
        finally:
            with contextlib.suppress(AttributeError):  # the DSP's own server cannot remove a file
                self._session.remove(name)

    def run(self, function: Any, tensors: list[Any]) -> float:
        function(*tensors)
        return 0  # the time of a call is mostly the link's

    def windows(self, library: Any, tensors: list[Any], count: int) -> list[float]:
        timer = library.time_evaluator(
            "main", self._device, number=1, repeat=count, min_repeat_ms=round(WINDOW_SECONDS * 1000)
        )
        return list(timer(*tensors).results)


class _BoardArgument(Argument):
    """RPC cannot make a tensor start inside an allocation, so only the end has a guard."""

    def __init__(self, spec: TensorSpec, device: Any) -> None:
        self.spec = spec
        self._guard = np.full(self.GUARD_BYTES, self.GUARD_VALUE, np.uint8)
        self._memory = tvm.runtime.empty((spec.nbytes + self.GUARD_BYTES,), "uint8", device)
        self.tensor = self._memory._create_view(spec.shape, spec.dtype)

    def write(self, content: Array) -> None:
        self._memory.copyfrom(np.concatenate([content, self._guard]))

    def read_with_guards(self) -> Array:
        return np.concatenate([self._guard, self._memory.numpy()])
