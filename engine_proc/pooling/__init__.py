"""The engine for models that embed, rerank or classify, which give one result for each text."""
