"""The fleet: how it scales with devices, and with the size of its store."""
