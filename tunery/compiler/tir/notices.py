"""Keeps those of TVM's warnings off the terminal that do not apply to Tunery's builds.

TVM writes them from C++, and has no setting for it.
"""

import contextlib
import os
import re
import sys
import tempfile
import threading
from collections.abc import Iterator

# A build for ROCm needs no GPU, and kernels get checks on their indices.
_NOTICES = re.compile(
    rb".*: Warning: (Unable to detect ROCm|Cannot get .* for AMD codegen|Fast mode segfaults).*\n"
)
_STDERR = threading.RLock()


@contextlib.contextmanager
def without_notices(are_expected: bool = True) -> Iterator[None]:
    """All else that goes to stderr meanwhile appears at the end. It is also a decorator."""
    if not are_expected:
        yield
        return
    with _STDERR, tempfile.TemporaryFile() as held, os.fdopen(os.dup(2), "wb") as terminal:
        sys.stderr.flush()
        os.dup2(held.fileno(), 2)
        try:
            yield
        finally:
            sys.stderr.flush()
            os.dup2(terminal.fileno(), 2)
            held.seek(0)
            terminal.write(_NOTICES.sub(b"", held.read()))
