"""Batched layers, which take the place of those parts of a transformers model that keep state."""
