"""Chooses the scheme for `--quantize auto`. It measures once, before any replica starts, so that all agree."""

import logging
from pathlib import Path

from msgspec.structs import replace

from shardline_cluster.sizing.gpus import GpuCapacity
from shardline_cluster.sizing.nodes import Share, spare_weight_bytes
from shardline_core.tokenizer.tokenizer import Tokenizer
from shardline_kernels.backends import available_backends, open_backend
from shardline_kernels.speed import int4_speedup
from shardline_workers.checkpoints.schemes import INT4, INT8, parse_scheme
from shardline_workers.checkpoints.sensitivity import choose_scheme, measure_sensitivity
from shardline_workers.checkpoints.sources.pinned import Dummy
from shardline_workers.checkpoints.weights import Weights

log = logging.getLogger("shardline")

# Prose, a question, arithmetic and code, so that no one kind of text decides.
TEXT = """The harbour town grew around a salt market. For two centuries its boats went north in spring and came home \
before the storms, and the families who owned them kept careful books. When the railway arrived in 1872, trade moved \
inland within a decade, and the warehouses were sold one by one.

Question: Why does ice float on water?
Answer: As water freezes, its molecules settle into an open lattice, so the same mass takes up more room. Ice is \
therefore about nine percent less dense than the liquid around it.

A shop sells pencils at 3 for $2. Twelve pencils cost 4 * 2 = 8 dollars, so a ten-dollar bill leaves $2 in change.

def median(values):
    ordered = sorted(values)
    middle = len(ordered) // 2
    if len(ordered) % 2:
        return ordered[middle]
    return (ordered[middle - 1] + ordered[middle]) / 2

"Are you sure this is the right road?" she asked. He looked at the map again and did not answer."""


def with_auto_scheme(
    weights: Weights,
    tokenizer_folder: Path,
    share: Share,
    backend: str,
    kv_tokens: int | None,
    room: GpuCapacity | None = None,
) -> Weights:
    """Returns `weights` with the chosen scheme. It measures on this machine's CPU, even for a replica on GPUs."""
    if weights.architecture.pooler:  # int4 gains speed only in decoding, which waits for memory
        return replace(weights, scheme=parse_scheme("int8"))
    log.info("Measuring each layer's error in int4, for --quantize auto")
    dummy = isinstance(weights.source, Dummy)
    tokens = list(TEXT.encode()[:256]) if dummy else Tokenizer.load(tokenizer_folder, (), "").encode(TEXT, True)
    tokens = [token % weights.architecture.vocab_size for token in tokens[: weights.architecture.max_positions]]
    matrices = measure_sensitivity(weights, tokens, share.threads)
    if room:  # this process has no GPU to time, and a GPU decodes as fast as it reads
        speedup, spare = INT8.bytes_per_weight / INT4.bytes_per_weight, room.spare_weight_bytes(weights, kv_tokens)
        basis = f"int4 is {speedup:.1f} times as small as int8"
    else:
        native = available_backends()[:-1]
        speedup = int4_speedup(open_backend(backend if backend in native else native[0], share.threads, share.spin))
        spare = spare_weight_bytes(weights, share.replica_memory_bytes, kv_tokens)
        basis = f"int4 decodes {speedup:.1f} times as fast as int8 here"
    scheme = choose_scheme(matrices, speedup, spare)

    removed = sum(matrix.divergence for matrix in matrices if matrix.name in scheme.wider)
    log.info(
        "%s. Keeping %d of %d matrices in int8 removes %.0f%% of its error",
        basis,
        len(scheme.wider),
        len(matrices),
        100 * removed / (sum(matrix.divergence for matrix in matrices) or 1),
    )
    return replace(weights, scheme=scheme)
