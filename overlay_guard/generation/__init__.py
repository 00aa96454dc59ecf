"""Token selection, output parsing and structured output, shared by the engines."""
