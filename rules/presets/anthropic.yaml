version: 1
description: Call Anthropic's models, without files, batches or administration
parameters:
  credential: {description: "of type header, with header: x-api-key"}
  host: {description: the host of the API, default: api.anthropic.com}
rules:
  - name: inference
    hosts: ${host}
    ports: 443
    methods: POST
    paths: [/v1/messages, /v1/messages/count_tokens]
    credential: ${credential}
  - name: models
    hosts: ${host}
    ports: 443
    methods: GET
    paths: /v1/models/**
    credential: ${credential}
  # Claude Code checks its connection with these.
  - name: hello
    hosts: ${host}
    ports: 443
    methods: [GET, HEAD]
    paths: [/, /api/hello]
