"""Times transformers on Llama-3-8B's shape, with its default attention and cache, and no wait between tokens."""

import time
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from benchmarks.gpu import results
from benchmarks.gpu.shapes import LLAMA_3_8B, TOY, config_of
from shardline_kernels.cuda.device import open_device


@torch.inference_mode()
def time_transformers() -> None:
    device = open_device()
    config = config_of(TOY if device.emulated else LLAMA_3_8B)
    with device.place:
        model: Any = AutoModelForCausalLM.from_config(config, dtype=config.dtype).eval()

    def now() -> float:
        device.download([])()
        return time.perf_counter()

    def speed(users: int, length: int, steps: int) -> float:
        tokens = torch.randint(config.vocab_size, (users, length), device=device.place)
        began = now()
        out = model(tokens, use_cache=True, logits_to_keep=1)
        prefilled = now()
        for _ in range(steps):
            out = model(out.logits.argmax(-1), past_key_values=out.past_key_values, use_cache=True)
        return users * steps / (now() - prefilled) if steps else tokens.numel() / (prefilled - began)

    for users in (1, 16, 64):  # each runs twice, since the first time warms up
        results.report("decode", batch=users, context=128, tokens_per_second=max(speed(users, 128, 16) for _ in "12"))
    results.report("prefill", tokens=4096, tokens_per_second=max(speed(1, 4096, 0) for _ in "12"))
