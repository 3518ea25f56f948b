"""How an engine's process comes to be: files fetched, a process forked, a model loaded."""
