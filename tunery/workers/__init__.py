"""The search worker and the child processes that run TVM for it."""
