"""Runs a GPU's kernels on the CPU, to check their results. It says nothing of speed."""
