"""A session on a board's DSP, through the RPC server of TVM 0.24's `apps/hexagon_api`.

It is opened as TVM's own launcher did. TVM 0.24 and 0.27 have the same RPC protocol and call
kernels alike: the conformance tests passed with 0.24's runtime, built for x86, in the DSP's place.
"""

import contextlib
import time
from typing import Any

import tvm.rpc

from tunery.core.errors import TuneryError, summary_of

# The server runs on the board's application processor. This function of it joins us to the DSP.
CONSTRUCTOR = "tvm.contrib.hexagon.create_hexagon_session"
# Both sizes are those of TVM's own launcher.
STACK_BYTES = 256 << 10
# The DSP's server never rewinds this buffer, and writes past its end unchecked. So it bounds all
# that one session may send, and not only one message.
RECEIVE_BYTES = 256 << 20
# More than any call's own message takes.
CALL_BYTES = 4 << 10


class DspSession:
    """Raises TuneryError if the board does not answer, or its DSP does not start."""

    def __init__(self, host: str, port: int, key: str, seconds: int) -> None:
        """The board ends the session after `seconds`, which is what frees it of a hung kernel."""
        arguments = [CONSTRUCTOR, "tunery", STACK_BYTES, "", RECEIVE_BYTES]
        self._began, self._seconds, self._sent = time.monotonic(), seconds, 0
        try:
            self._rpc = tvm.rpc.connect(host, port, key, seconds, arguments)
            self._rpc.get_function("device_api.hexagon.acquire_resources")()
        except Exception as error:
            if "Error caught from RPC call" in str(error) or isinstance(error, AttributeError):
                cause = (
                    f"the server at {host}:{port} gives no session on a DSP; a board needs "
                    "tvm_rpc_android and libhexagon_rpc_skel.so from TVM 0.24"
                )
            else:
                cause = f"no board answers at {host}:{port}"
            raise TuneryError(f"{cause}: {summary_of(error)}") from None
        # The DSP's runtime gives its own memory the name `cpu`, which kernels of kind `llvm` want.
        self.device = self._rpc.cpu()

    @staticmethod
    def capacity() -> int:
        """The bytes of tensors and libraries that a session may be sent. The rest is for calls."""
        return RECEIVE_BYTES * 7 // 8

    def has_room(self, size: int) -> bool:
        """Whether that many bytes can be sent, with time left to run kernels afterwards."""
        is_young = time.monotonic() - self._began < self._seconds / 2
        return is_young and self._sent + size <= self.capacity()

    def count(self, size: int = 0) -> None:
        """Note a call that carries `size` bytes of data."""
        self._sent += size + CALL_BYTES

    def upload(self, path: str, content: bytes) -> None:
        self.count(len(content))
        self._rpc.upload(bytearray(content), path)

    def load(self, path: str) -> Any:
        self.count()
        return self._rpc.get_function("tvm.hexagon.load_module")(path)

    def close(self) -> None:
        """Give the DSP's power vote, threads and memory back, and free the server for the next."""
        # A session that crashed or ran out of time has done both already.
        with contextlib.suppress(RuntimeError, AttributeError):
            self._rpc.get_function("device_api.hexagon.release_resources")()
        with contextlib.suppress(RuntimeError):
            self._rpc._sess.get_function("CloseRPCConnection")()
