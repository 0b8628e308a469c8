"""Decides what each step of an encoder runs: whole texts from any requests, end to end, with no padding."""

from array import array

from shardline_core.hashing import BLOCK_TOKENS
from shardline_workers.engine.scheduler import Chunk, Proposer, Scheduler
from shardline_workers.engine.sequence import Sequence


class EncoderScheduler(Scheduler):
    """Schedules sequences that cannot be cut into chunks, since every token sees the last one.

    Their KV lasts for one layer, so each step deals out the cache's blocks afresh, and there is no prefix cache.
    """

    def cached_tokens(self, sequence: Sequence) -> int:
        return 0

    def accept(self, sequence: Sequence, tokens: list[int]) -> None:
        return

    def schedule(self, proposer: Proposer | None = None) -> list[Chunk]:
        """Takes sequences in their turn until the step is full. The last may run past its tokens."""
        chunks: list[Chunk] = []
        tokens = blocks = 0
        background = not self._shares.keys(False)  # or else it would lengthen the step that a client waits for
        while tokens < self._step_tokens and len(chunks) < self._max_running:
            if (sequence := self._shares.start_whole(background)) is None:
                break
            length = sequence.computed = sequence.prompt_length
            sequence.blocks = array("i", range(blocks, blocks := blocks + -(-length // BLOCK_TOKENS)))
            chunks.append(Chunk(sequence, 0, length, sequence.next_logit))
            tokens += length
        return chunks

    def _release(self, sequence: Sequence) -> None:
        return
