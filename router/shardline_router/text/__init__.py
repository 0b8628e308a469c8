"""Text to tokens and back: the tokenizer, streaming decoding and stop strings."""
