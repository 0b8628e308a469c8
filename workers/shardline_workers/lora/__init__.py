"""Reads PEFT's LoRA adapters, shards them, and holds them in a rank's slots."""
