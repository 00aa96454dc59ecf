"""File and hub helpers that depend only on `errors`."""
