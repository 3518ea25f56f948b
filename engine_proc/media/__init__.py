"""Images: from a request's bytes to the rows that stand for them in a prompt."""
