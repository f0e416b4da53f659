"""Running CUDA source on this CPU. Its instructions follow NVIDIA's PTX manual.

It is built to expose mistakes. Each thread is a fiber that runs until it must wait, and each case
runs in forward and in reverse order, so a missing barrier gives a wrong result. Shared memory
starts poisoned. Asynchronous instructions take effect as late as NVIDIA's PTX manual allows, and
their destinations are poisoned until then. A misaligned access, one outside a buffer, and a missing
fence are faults. Sums are exact float32, however the hardware would round them.
"""
