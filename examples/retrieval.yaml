# yaml-language-server: $schema=../docs/config.schema.json
models:
  chat: HuggingFaceTB/SmolLM2-360M-Instruct
  embed: sentence-transformers/all-MiniLM-L6-v2
  rerank: cross-encoder/ms-marco-MiniLM-L6-v2
