"""Decodes a request's images, and encodes them into embeddings for the prompt."""
