"""Public benchmarks, and generated benchmarks that need no framework."""
