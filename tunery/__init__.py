"""An auto-scheduling search service on Apache TVM.

The public surface is the command line, the HTTP API, the settings and the log format.
The Python modules are internal.
"""

__version__ = "0.1.0"
