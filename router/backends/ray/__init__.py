"""Engines on the nodes of a Ray cluster. Only a file with `cluster` gets this imported."""
