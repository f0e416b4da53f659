"""Runs generated CUDA source on the CPU, to check its results. It says nothing of speed."""
