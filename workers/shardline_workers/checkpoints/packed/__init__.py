"""Reads quantized checkpoints in safetensors files: GPTQ, AWQ, compressed-tensors and fp8."""
