policies:
  - name: api
    limit: 1000
    window: 1m
    plans: {pro: 10000}
    overrides:
      acme: 5000
      "free:*": 100

  - name: llm
    limit: 30000
    window: 1m
    fair:
      weights: {"enterprise:*": 4, "pro:*": 2}

  - {name: search, algorithm: bucket, limit: 60, window: 1m, burst: 5}
  - {name: login, algorithm: sliding, limit: 5, window: 1m}
  - {name: streams, algorithm: concurrency, limit: 2, ttl: 30s}
