"""Guesses with the checkpoint's own MTP head, whose caches lie in the served model's blocks."""

import copy
import math
from array import array
from collections import defaultdict
from collections.abc import Mapping

from msgspec.structs import replace

from shardline_core.hashing import BLOCK_TOKENS
from shardline_workers.engine.batches import build_batch
from shardline_workers.engine.drafter import Drafter, Drawn, draw
from shardline_workers.engine.model_runner import ModelRunner
from shardline_workers.engine.sampler import choose
from shardline_workers.engine.scheduler import Chunk
from shardline_workers.engine.sequence import Sequence
from shardline_workers.engine.spec import ReplicaSpec
from shardline_workers.models.sharding import Shard
from shardline_workers.speculation.acceptance import Guess


class MtpDrafter(Drafter):
    """Runs `MtpHead` on a sequence's own blocks, which hold the hidden states too. So it needs no scheduler.

    The head's row at a position takes the next token, so a block's KV depends on its hash and on the token after it.
    Where sequences part at the end of a shared block, its last row is that of whichever the head read last.
    """

    def __init__(self, spec: ReplicaSpec, runner: ModelRunner) -> None:
        self._step_tokens, self._runner, self._sampler = spec.step_tokens, runner, runner.sampler()
        model = spec.weights.architecture
        self._vocab_size, whole = model.vocab_size, Shard(model)
        served = Shard(replace(model, mtp_layers=())).active_layer_weights
        own = whole.active_layer_weights - served
        self.size = (own + whole.head_weights) / (served + whole.head_weights)
        self._row_share = own / (own + whole.head_weights)  # of a drawing row's work, in one that it only reads
        self._read: dict[int, tuple[bytes, int]] = {}  # by block: the hash and next token that the head's KV is for

    def room(self, sequence: Sequence) -> int:
        """The head goes on from its own drafts only within the block of the sequence's last hidden state."""
        return BLOCK_TOKENS - (len(sequence.tokens) - 2) % BLOCK_TOKENS

    def lag(self, sequence: Sequence) -> int:
        if not sequence.mtp_rows:
            blocks = range((len(sequence.tokens) - 1) // BLOCK_TOKENS)
            unread = (index for index in blocks if self._read.get(sequence.blocks[index]) != _key(sequence, index))
            sequence.mtp_rows = next(unread, len(blocks)) * BLOCK_TOKENS
        return math.ceil((len(sequence.tokens) - 1 - sequence.mtp_rows) * self._row_share)

    def step(self, guesses: Mapping[Sequence, Guess]) -> tuple[Drawn, int]:
        chunks: dict[Sequence, Chunk] = {}  # these count the positions of tokens, which are one past their rows'
        left = self._step_tokens
        for sequence in sorted(guesses, key=lambda each: len(each.tokens) - each.mtp_rows):
            drafted = copy.copy(sequence)
            drafted.drafts = array("i", guesses[sequence].tokens)
            last = drafted.length - 1
            start = last if drafted.drafts else min(sequence.mtp_rows + 1, last)
            if size := min(last + 1 - start, left):
                chunks[sequence], left = Chunk(drafted, start, start + size, min(last, start + size)), left - size
        batch = build_batch(list(chunks.values()), defaultdict(int))  # no adapter changes the head
        logits = self._runner.forward(batch._replace(positions=batch.positions - 1, draft=True))
        for sequence, chunk in chunks.items():
            if not chunk.sequence.drafts:
                self._note_rows(sequence, chunk.start - 1, chunk.end - 1)
        drawing = [(sequence, chunk) for sequence, chunk in chunks.items() if chunk.first_logit < chunk.end]
        choices = {
            sequence: choose(chunk.sequence, chunk.end, row, logits.shape[1])
            for row, (sequence, chunk) in enumerate(drawing)
        }
        read = math.ceil((len(batch.tokens) - len(choices)) * self._row_share)
        return draw(self._sampler, logits, choices, self._vocab_size), len(choices) + read

    def end(self, sequence: Sequence) -> None:
        return

    def flush(self) -> None:
        self._read.clear()

    def _note_rows(self, sequence: Sequence, start: int, end: int) -> None:
        """Remembers that the head has run the rows [start, end) on the model's own hidden states."""
        sequence.mtp_rows = end
        for index in range(start // BLOCK_TOKENS, end // BLOCK_TOKENS):
            self._read[sequence.blocks[index]] = _key(sequence, index)
        if end % BLOCK_TOKENS:
            self._read.pop(sequence.blocks[end // BLOCK_TOKENS], None)


def _key(sequence: Sequence, index: int) -> tuple[bytes, int]:
    return sequence.hashes(index, index + 1)[0], sequence.tokens[(index + 1) * BLOCK_TOKENS]
