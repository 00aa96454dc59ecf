"""Readers for users' text files, tables and documents."""
