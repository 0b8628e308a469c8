"""The registry of GGUF architectures. Each gives the config keys that only its family has.

A file leaves out what llama.cpp knows by heart, such as Llama 4's chunk size. Those values are the published models'.
"""

from shardline_workers.checkpoints.gguf.families import attention_only, latent, lfm2, mamba, qwen

GGUF_FAMILIES = attention_only.FAMILIES | qwen.FAMILIES | mamba.FAMILIES | lfm2.FAMILIES | latent.FAMILIES
