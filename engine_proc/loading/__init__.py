"""Builds an engine from a checkpoint, sizes its KV cache, and checks that it works."""
