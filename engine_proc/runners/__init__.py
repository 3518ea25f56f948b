"""Runners compute logits for a batch. The batch is always an argument, never a global."""
