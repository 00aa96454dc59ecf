"""Each way of using overlay_guard, timed beside its baseline: `python -m benchmarks`."""
