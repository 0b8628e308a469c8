"""One rank: its scheduler, KV cache, model, weights and sampling."""
