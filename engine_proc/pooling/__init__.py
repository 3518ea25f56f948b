"""Models that give one result for a whole text: embeddings and rerank scores."""
