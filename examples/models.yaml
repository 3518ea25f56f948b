# yaml-language-server: $schema=../docs/config.schema.json
#
# Two small chat models, on the GPU if there is one. Each gets a memory share worked out from its
# own size; set `memory_fraction: 0.3` or `memory: 6GiB` under a model to choose it yourself.
# Saving this file applies it to the running server.

models:
  chat:
    model: HuggingFaceTB/SmolLM2-360M-Instruct
  fast:
    model: HuggingFaceTB/SmolLM2-135M-Instruct
