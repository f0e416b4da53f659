"""Whole models: the recipe of passes, extraction, and the workload that holds the result."""
