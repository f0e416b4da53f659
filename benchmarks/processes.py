"""Running one of Tunery's parts for as long as a benchmark needs it."""

import contextlib
import re
import subprocess
import sys
from collections.abc import Iterator

from benchmarks.tuners import ENVIRONMENT


@contextlib.contextmanager
def started(ready: str, *command: object, **variables: str) -> Iterator[re.Match[str]]:
    """`command` follows `python -m`, and `ready` is a pattern for what it then says."""
    words, environment = [sys.executable, "-m", *map(str, command)], ENVIRONMENT | variables
    with subprocess.Popen(words, env=environment, stderr=subprocess.PIPE, text=True) as process:
        try:
            yield next(filter(None, (re.search(ready, line) for line in process.stderr or ())))
        finally:
            process.terminate()
