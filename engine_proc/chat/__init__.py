"""Chat templates, and the markup in which models write their reasoning and their tool calls."""
