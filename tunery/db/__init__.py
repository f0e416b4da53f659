"""The store: SQL is the only state."""
