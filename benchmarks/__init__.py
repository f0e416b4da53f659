"""Speed, measured beside the libraries and MetaSchedule. See docs/benchmarks.md."""
