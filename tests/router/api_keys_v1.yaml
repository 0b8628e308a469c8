# Version 1 of the file of API keys. Every later Shardline must read it as it is.
version: 1
keys:
  - name: search
    key: sk-search-0123
    max_open_requests: 8
    max_sequences: 64
    requests_per_minute: 600
    tokens_per_minute: 100000
    min_priority: 0
  - name: nightly
    key: [sk-nightly-old, sk-nightly-new]
    min_priority: 10
    cache: search
  - name: digits
    key: 0123
