"""What CUDA and ROCm share: from a schedule to its launches, and a run of them on the host."""
