"""Forty apps in the shapes of the public tutorials, written from the quickstart alone."""
