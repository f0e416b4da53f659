"""Devices behind TVM RPC, one kind a file, and the client that talks to them."""
