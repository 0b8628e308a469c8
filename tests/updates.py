"""A trainer's side of a weight update, and the update of a replica that has no `LLM` around it."""

import shutil

import torch
from msgspec.structs import replace
from transformers import AutoModelForCausalLM

from shardline_core.storage.memory_file import MemoryFile
from shardline_workers.checkpoints.formats.tensor_stream import stream_pieces
from shardline_workers.checkpoints.sources.pinned import Sent


class Trainer:
    """Holds a transformers model, whose parameters each step moves."""

    def __init__(self, folder, kind=AutoModelForCausalLM, **options):
        self._folder, self.model, self.steps = folder, kind.from_pretrained(folder, **options), 0

    @torch.no_grad()
    def step(self):
        self.steps += 1
        generator = torch.Generator().manual_seed(self.steps)
        for parameter in self.model.parameters():
            parameter += 0.02 * torch.randn(parameter.shape, generator=generator).to(parameter.dtype)
        return self.model.named_parameters()

    def save(self, folder):
        """Writes the checkpoint from which a fresh server would start."""
        shutil.copytree(self._folder, folder, ignore=shutil.ignore_patterns("*.safetensors*"), dirs_exist_ok=True)
        self.model.save_pretrained(folder)
        return folder


def update(replica, planned, named_tensors):
    """Gives a replica of `tests/replicas.py`, which was started from the spec `planned`, a trainer's tensors."""
    with MemoryFile.create() as memory:
        for piece in stream_pieces(named_tensors):
            memory.write(piece)
        source = Sent.pin(memory.path, planned.weights.source)
        with replica.staging(replace(planned, weights=replace(planned.weights, source=source))):
            try:
                replica.swap()
            finally:
                replica.restart()
