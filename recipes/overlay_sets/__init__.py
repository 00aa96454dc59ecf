"""The three bundled sets of overlays: their examples, their training and their measurement."""
