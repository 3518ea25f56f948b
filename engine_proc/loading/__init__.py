"""Builds an engine within its share, and checks that it works."""
