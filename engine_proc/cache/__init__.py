"""The paged KV cache's bookkeeping: sequences, batches, blocks and prefix caching."""
