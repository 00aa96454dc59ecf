"""Benchmarks that run the frozen model and the overlay side by side, on the same rows."""
