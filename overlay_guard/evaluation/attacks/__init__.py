"""Adaptive attacks, each run with the same budget against every defense."""
