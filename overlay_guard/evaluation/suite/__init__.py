"""The project's own benchmark: generated cases, run through guarded chains and agents."""
