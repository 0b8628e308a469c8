"""Scores tokens with llama.cpp. It runs in the peer's environment, so it imports nothing of Shardline's.

python peer_logprobs.py FILE.gguf THREADS < passages.json > logprobs.json
"""

import json
import sys

import numpy as np
from llama_cpp import Llama


def main(gguf: str, threads: int) -> None:
    passages: list[list[int]] = json.load(sys.stdin)
    context = max(map(len, passages))
    model = Llama(gguf, n_ctx=context, n_threads=threads, n_threads_batch=threads, logits_all=True, verbose=False)
    logprobs = []
    for tokens in passages:
        model.reset()
        model.eval(tokens)
        for logits, token in zip(model.scores, tokens[1:], strict=False):
            shifted = logits.astype(np.float64) - logits.max()
            logprobs.append(float(shifted[token] - np.log(np.exp(shifted).sum())))
    json.dump(logprobs, sys.stdout)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
