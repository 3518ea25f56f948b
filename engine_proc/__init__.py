"""The engine: everything that runs in a model's own process, and the protocol that it speaks."""
