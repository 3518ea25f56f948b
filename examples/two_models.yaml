models:
  chat:
    model: HuggingFaceTB/SmolLM2-135M-Instruct
  embed:
    model: sentence-transformers/all-MiniLM-L6-v2
