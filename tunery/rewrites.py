"""A rewrite record: a function that replaces the submitted one. It is stored in a trace's place."""

import base64
import json
import zlib
from typing import NamedTuple

_MARK = "rewrite:"


class Rewrite(NamedTuple):
    structural_hash: str
    module: str
    script: str
    trace: str  # has no effect: TVM drops a record with none


def is_rewrite(stored: str) -> bool:
    return stored.startswith(_MARK)


def encode(rewrite: Rewrite) -> str:
    return _MARK + base64.b64encode(zlib.compress(json.dumps(rewrite).encode())).decode()


def decode(stored: str) -> Rewrite:
    return Rewrite(*json.loads(zlib.decompress(base64.b64decode(stored.removeprefix(_MARK)))))
