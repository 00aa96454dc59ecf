"""Adapters between frameworks and `Guard`."""
