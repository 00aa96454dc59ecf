"""Training adapters. Importing this package loads no torch."""
