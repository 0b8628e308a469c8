"""Reads llama.cpp's GGUF files. Only `tensors` imports torch."""
