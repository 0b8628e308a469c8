"""Has a prefill replica read a long prompt, and streams the blocks to the replica that will decode it."""

from typing import TYPE_CHECKING

from shardline_core.messages import Output, Prefetch, Sampling, Submit
from shardline_router.fleet.balancer import Balancer, Ticket

if TYPE_CHECKING:
    from shardline_router.fleet.link import Link
    from shardline_router.fleet.request_state import Sequence


class Prefill:
    """Follows one prompt on a prefill replica, the *reader*, while its sequences keep their places on the decoder.

    To the reader it is a sequence that asks for no token. However it ends, the decoder is then sent the sequences,
    fetches what it still lacks, and computes what it could not get. So the reader is only ever a cache.
    """

    def __init__(
        self, sequences: list["Sequence"], reader: "Link", ticket: Ticket, decoder: "Link", balancer: Balancer
    ) -> None:
        self.request, self.ticket, self.id = sequences[0].request, ticket, 0  # the id names it on the reader's link
        self._waiting = dict.fromkeys(sequences)
        self._reader, self._decoder, self._balancer = reader, decoder, balancer
        self._forwarded = 0  # how many blocks the decoder has been told of
        self._begun = False
        for sequence in sequences:
            sequence.prefill = self

    def command(self, peer: "Link | None") -> Submit:
        request, first = self.request, next(iter(self._waiting))
        return Submit(
            self.id,
            first.prompt,
            Sampling(max_tokens=0),
            request.tokenized.cache_salt,
            adapter=request.adapter,
            request=request.number,
            key=request.trace.key,
            priority=request.tokenized.priority,
            epoch=request.epoch,
            images=first.images,
            peer=peer.address if peer else None,
        )

    def forward_blocks(self) -> None:
        """Has the decoder fetch the blocks that the reader has made since the last call."""
        made, wanted = self._balancer.made(self.ticket, self._forwarded, self._decoder.replica)
        self._forwarded = made
        if wanted:
            self._decoder.send(Prefetch(wanted, self._reader.address, self.request.epoch))

    def receive(self, output: Output, step_began: float) -> None:
        """Takes the reader's output. An error is left for the decoder to meet and to report."""
        if not self._begun and output.cached_tokens is not None:
            self._begun = True
            for sequence in self._waiting:
                sequence.cached_at_prefill = output.cached_tokens
                self._reader.meter.queue_wait.observe(max(0.0, step_began - self.request.admitted))
        if output.finish:
            self._reader.meter.split_prompts += output.finish != "error"
            self.end(cancel=False)

    def end(self, cancel: bool = True) -> None:
        """Takes it off the reader, and starts the sequences that still wait for it."""
        self._reader.end_prefill(self, cancel)
        for sequence in self._waiting:
            sequence.prefill = None
            sequence.peer = self._reader if self._reader.is_open else sequence.peer
            self._decoder.start(sequence)

    def forget(self, sequence: "Sequence") -> None:
        """Drops a sequence that has left the decoder. The reader keeps in its cache what it has computed."""
        sequence.prefill = None
        del self._waiting[sequence]
        if not self._waiting:
            self.end()
