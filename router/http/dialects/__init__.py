"""Other vendors' APIs, as translations onto a chat completion."""
