"""From a schedule to CUDA source, a cubin, and a run on the host."""
