"""The HTTP API. Nothing here imports TVM."""
