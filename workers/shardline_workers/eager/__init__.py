"""Serves any other causal model by running transformers' own modelling code over the paged KV cache."""
