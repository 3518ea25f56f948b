"""Another OpenAI-compatible server as a model's engine."""
