"""A kernel as files: its TIR, its schedule, its source, its library, and a way to call it."""
