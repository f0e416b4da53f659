"""Talking to a measurer over TVM RPC. Runs in a child process, which holds the session."""

import json
import signal
from pathlib import Path
from typing import Any

import tvm.rpc

from tunery.workers.messages import Address, DeviceInfo, TrialStatus, Verdict
from tunery.workers.processes import describe_exit

CHUNK_BYTES = 1 << 20
# A session keeps about 100 KiB from every kernel that it has loaded.
CALLS_PER_SESSION = 200

# A new session costs more than a kernel's timing, so a healthy one is used again.
_sessions: dict[Address, Any] = {}
_calls: dict[Address, int] = {}


def describe(address: Address) -> DeviceInfo:
    return DeviceInfo.from_json(json.loads(_call(address, "describe")))


def check(address: Address, cases: Path, limit: float, binary: bytes) -> Verdict:
    return _judge(address, "check", cases, limit, binary)


def measure(
    address: Address, cases: Path, limit: float, binary: bytes, pacer: bytes | None
) -> Verdict:
    return _judge(address, "measure", cases, limit, binary, pacer)


def race(
    address: Address, cases: Path, limit: float, seconds: float, binaries: list[bytes]
) -> list[float]:
    _send_cases(address, cases)
    return list(json.loads(_call(address, "race", cases.name, limit, seconds, *binaries)))


def _judge(address: Address, function: str, cases: Path, limit: float, *rest: object) -> Verdict:
    _send_cases(address, cases)
    try:
        answer = json.loads(_call(address, function, cases.name, limit, *rest))
    except ConnectionError:
        code = _call(address, "last_exit")
        if code in (0, -signal.SIGKILL):
            raise  # the server or the session was ended from outside, and the kernel may be right
        if code == -signal.SIGALRM:
            return Verdict(TrialStatus.TIMED_OUT, f"the kernel did not return within {limit:.3g} s")
        return Verdict(TrialStatus.CRASHED, f"the kernel crashed: {describe_exit(code)}")
    verdict = Verdict(TrialStatus(answer.pop("status")), **answer)
    if not verdict.ok:
        del _sessions[address]  # the kernel may have damaged the session's memory
    return verdict


def _send_cases(address: Address, cases: Path) -> None:
    """Every use of the device begins here, so this is also where a used session is replaced."""
    if _calls.get(address, 0) >= CALLS_PER_SESSION:
        _sessions.pop(address, None)  # closes it: the server takes one at a time
    if _call(address, "find_cases", cases.name, str(cases)):
        return
    size = cases.stat().st_size
    with cases.open("rb") as file:
        for offset in range(0, size, CHUNK_BYTES):
            last = offset + CHUNK_BYTES >= size
            _call(address, "receive_cases", cases.name, offset, file.read(CHUNK_BYTES), last)


def _call(address: Address, function: str, *arguments: object) -> Any:
    if address not in _sessions:
        _sessions[address], _calls[address] = tvm.rpc.connect(*address), 0
    _calls[address] += 1
    try:
        return _sessions[address].get_function(f"tunery.{function}")(*arguments)
    except Exception as error:
        # Not raised from here: the traceback would keep the session open, and the server busy.
        failure = str(error)
    del _sessions[address]
    raise ConnectionError(failure)
