"""The engine for embedding and rerank models, which give one result for each text."""
