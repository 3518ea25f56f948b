# yaml-language-server: $schema=../../docs/config.schema.json
# One device for two teams. Run tune.py first, which writes the adapter, and set both variables.
api_keys:
  - name: helpdesk
    key: ${HELPDESK_KEY}
    models: [speech, mood, support]
    priority: high
  - name: search
    key: ${SEARCH_KEY}
    models: [embed, chat]
    max_concurrent: 8
    tokens_per_minute: 200000
    priority: low

models:
  chat:
    model: HuggingFaceTB/SmolLM2-135M-Instruct
    adapters:
      support: ./loras/support
  speech: openai/whisper-tiny   # needs: pip install 'bulkhead-router[speech]'
  mood: distilbert/distilbert-base-uncased-finetuned-sst-2-english
  embed: sentence-transformers/all-MiniLM-L6-v2
