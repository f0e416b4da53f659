"""Building for AMD's GPUs, and launching on one."""
