"""Gives a replica on a CPU an engine that plans each step before it has the last one's tokens, as on a GPU."""

import numpy as np
from msgspec.structs import replace

from shardline_kernels.sampling import placeholder
from shardline_workers.engine.engine import Engine


class Overlapping:
    """Stands in for a GPU's back end: only it knows the tokens of a step whose results have not been asked for."""

    overlaps = True

    def __init__(self, runner):
        self._forward, self._sample, self._last = runner.forward, runner.backend.sampler(), []
        self.fed, self.image_encoder = 0, runner.image_encoder

    def sampler(self):
        return self

    def forward(self, batch):
        self.fed += int((batch.tokens < 0).sum())
        return self._forward(batch._replace(tokens=self._resolve(batch.tokens)))

    def __call__(self, logits, choices, queries):
        for index, choice in enumerate(choices):
            if penalties := choice.penalties:
                choices[index] = choice._replace(penalties=penalties._replace(tokens=self._resolve(penalties.tokens)))
        result = self._sample(logits, choices, queries)
        self._last = result().tokens
        return result

    def _resolve(self, tokens):
        return np.array([token if token >= 0 else max(self._last[placeholder(token)], 0) for token in tokens], np.int32)


def overlap(replica, **limits):
    device = Overlapping(replica.runners[0])
    replica.engine = Engine(replace(replica.spec, **limits), device)
    return device
