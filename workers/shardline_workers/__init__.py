"""Implements one rank of a replica: its engine, KV cache, model, checkpoints and LoRA adapters."""
