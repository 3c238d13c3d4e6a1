version: 1
description: Call OpenAI's models, without files, fine-tuning or administration
parameters:
  credential: {description: of type bearer}
  host: {description: the host of the API, default: api.openai.com}
rules:
  - name: inference
    hosts: ${host}
    ports: 443
    methods: POST
    paths:
      - /v1/responses
      - /v1/responses/compact
      - /v1/responses/input_tokens
      - /v1/responses/resp_*/cancel
      - /v1/chat/completions
      - /v1/completions
      - /v1/embeddings
      - /v1/moderations
      - /v1/images/generations
      - /v1/images/edits
      - /v1/audio/speech
      - /v1/audio/transcriptions
      - /v1/audio/translations
    credential: ${credential}
  # Codex tries this before it falls back to POST.
  - name: websocket
    hosts: ${host}
    ports: 443
    methods: GET
    paths: /v1/responses
    websocket: true
    credential: ${credential}
  - name: read
    hosts: ${host}
    ports: 443
    methods: GET
    paths: [/v1/models/**, /v1/responses/resp_*]
    credential: ${credential}
