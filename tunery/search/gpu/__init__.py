"""What the GPU rules share. Only `fragments` and `tensorizer` are particular to NVIDIA."""
