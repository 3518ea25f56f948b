"""GGUF files, which are presented as the transformers checkpoints that they were made from."""
