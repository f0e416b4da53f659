"""Schedule rules, one a file. Each reads the structure of a function, never its names."""
