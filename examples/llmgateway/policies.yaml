policies:
  # The provider's tokens, divided among organisations and then among their teams.
  - name: llm-tokens
    limit: 10000
    window: 1m
    fair:
      separator: "/"
      weights: {acme: 3, acme/search: 2}
      caps: {"trial:*": 1000, acme/batch: 2000}

  # These three are for each organisation.
  - name: llm-daily-tokens
    limit: 500000
    window: day
  - name: llm-requests
    limit: 20
    window: 1m
  - name: llm-streams
    algorithm: concurrency
    limit: 4
