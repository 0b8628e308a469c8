"""Loads, saves and checksums a model's shards in this process, with no replica around them."""

from pathlib import Path

import msgspec
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from shardline_cluster.model.resolve import resolve_model
from shardline_core.settings import ModelSettings
from shardline_kernels.backends import available_backends, open_backend
from shardline_workers.checkpoints.loader import load_weights
from shardline_workers.checkpoints.saves.local_weights import checksum
from shardline_workers.checkpoints.saves.target import abandon_save, begin_save, combine_checksums, finish_save
from shardline_workers.checkpoints.saves.writer import write_shard
from shardline_workers.models.decoder import build_model


def travelled(message):
    """As it reaches another process."""
    return msgspec.msgpack.decode(msgspec.msgpack.encode(message), type=type(message))


def resolve(source, tokenizer=None, key_file=None, **flags):
    return resolve_model(ModelSettings(model=str(source), key_file=key_file and str(key_file), **flags), tokenizer)


def load_rank(weights, rank=0, backend=None, on_progress=lambda *_: None):
    opened = open_backend(backend or available_backends()[0], 1, False)
    layers = build_model(weights.shard(rank)).layers
    load_weights(travelled(weights), layers, opened, 1, on_progress)
    return layers, opened


class Shards:
    def __init__(self, source, backend=None, **flags):
        self.model = resolve(source, **flags)
        self.weights = self.model.weights
        self.ranks = [load_rank(self.weights, rank, backend) for rank in range(self.weights.ranks)]

    @property
    def checksum(self):
        return combine_checksums([travelled(checksum(*rank)) for rank in self.ranks])

    def write(self, request, on_progress=lambda *_: None):
        return [travelled(write_shard(travelled(request), self.weights, *rank, on_progress)) for rank in self.ranks]

    def save(self, target, format="safetensors", key_file=None, overwrite=False, on_progress=lambda *_: None):
        request = begin_save(str(target), format, key_file and str(key_file), overwrite)
        try:
            self.saved = finish_save(request, self.weights, self.model.files, self.write(request, on_progress))
        except BaseException:
            abandon_save(request)
            raise
        return target


def write_byte_tokenizer(folder):
    """Gives a model of 256 tokens a tokenizer and a chat template."""
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    tokenizer = Tokenizer(models.BPE({letter: index for index, letter in enumerate(sorted(alphabet))}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "PreTrainedTokenizerFast"}')
    (folder / "chat_template.jinja").write_text("{% for m in messages %}{{ m.content }}{% endfor %}")
    return folder


def contents(folder):
    return {file.name: file.read_bytes() for file in Path(folder).iterdir()}


def flip(file, position):
    data = bytearray(file.read_bytes())
    data[position] ^= 1
    file.write_bytes(data)
