"""Engines on the nodes of a Ray cluster. This is imported only if the config has `cluster`."""
