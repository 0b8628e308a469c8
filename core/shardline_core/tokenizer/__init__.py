"""Holds a model's tokenizer and chat template."""
