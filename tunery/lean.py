"""Ways to make importing TVM cheaper. Call them before it is imported."""

import os
import sys


def hide_pytorch() -> None:
    """TVM imports it if it is installed, which takes seconds and hundreds of megabytes."""
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]


def use_runtime_only() -> None:
    hide_pytorch()
    os.environ["TVM_USE_RUNTIME_LIB"] = "1"
