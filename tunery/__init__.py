"""An auto-scheduling search service on Apache TVM.

The public surface is the command line, the HTTP API, the settings, the log format, and the names
exported here. The modules are internal.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tunery.client import Client as Client
    from tunery.errors import TuneryError as TuneryError
    from tunery.jobs import Job as Job

__version__ = "0.1.0"

_HOMES = {"Client": "tunery.client", "Job": "tunery.jobs", "TuneryError": "tunery.errors"}


def __getattr__(name: str) -> Any:
    """Imported on first use, since a measurer has none of the client's dependencies."""
    if name not in _HOMES:
        raise AttributeError(f"module 'tunery' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)
