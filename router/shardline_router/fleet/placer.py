"""Carries out the balancer's decisions: it sends sequences to links, and says where their KV is to come from."""

from collections.abc import Collection, Iterable, Mapping
from itertools import groupby

from shardline_core.messages import Prefetch
from shardline_router.fleet.balancer import Balancer, Ticket
from shardline_router.fleet.hot_prefixes import HotPrefixes
from shardline_router.fleet.link import Link
from shardline_router.fleet.prefill import Prefill
from shardline_router.fleet.request_state import RequestState, Sequence, count_tokens


class Placer:
    """Places sequences among the replicas that the dispatcher allows, and helps a replica that has just joined."""

    def __init__(self, balancer: Balancer, links: Mapping[str, Link]) -> None:
        self._balancer, self._links = balancer, links
        self._hot = HotPrefixes()
        self.readers: dict[int, list[str]] = {}  # by epoch, the prefill replicas that take prompts
        self.lacking: dict[str, Collection[str]] = {}  # by replica, the adapters that it could not load

    def able(self, request: RequestState, among: Collection[str]) -> Collection[str]:
        """Leaves out the replicas that could not load the request's adapter."""
        if not request.adapter:
            return among
        return [name for name in among if request.adapter not in self.lacking.get(name, ())]

    def place_new(self, request: RequestState, among: Collection[str]) -> None:
        self.place(request.unfinished.values(), among)
        first = request.sequences[0]
        self._hot.note(request.epoch, first.hashes, first.ticket.reused_blocks)

    def place(self, sequences: Iterable[Sequence], among: Collection[str], source: Link | None = None) -> None:
        """Has the balancer pick one of those replicas for each sequence, and submits the sequence to it.

        `source` is the replica that they have just left, which holds more of their KV than the balancer knows.
        """
        for _, group in groupby(sequences, key=lambda sequence: id(sequence.hashes)):
            choices = list(group)
            request, hashes = choices[0].request, choices[0].hashes
            able = self.able(request, among) or among  # if every replica lacks its adapter, one of them will say why
            tickets = self._balancer.place(hashes, count_tokens(choices), len(choices), able, request.trace.background)
            if self.readers and not source:
                self._split(choices, tickets)
            for sequence, ticket in zip(choices, tickets, strict=True):
                sequence.peer = source or self._links.get(ticket.peer)
                self._links[ticket.replica].submit(sequence, ticket)

    def share_queues(self, newcomer: Link, among: Collection[str]) -> None:
        """Moves a share of the sequences that wait on those replicas to one of them that has just joined."""
        links, lacking = [self._links[name] for name in among], self.lacking.get(newcomer.replica, ())
        share = -(-sum(len(link.sequences) for link in links) // len(links))
        for link in links:
            if (surplus := min(len(link.sequences) - share, link.load.waiting, share - len(newcomer.sequences))) > 0:
                queued = [
                    each
                    for each in link.sequences.values()
                    if not (each.started or each.prefill) and each.request.epoch == newcomer.epoch
                ]
                moving = [each for each in queued if each.request.adapter not in lacking][-surplus:]
                for sequence in moving:
                    link.recall(sequence)
                self.place(moving, [newcomer.replica])

    def warm_up(self, newcomer: Link) -> None:
        """Has a replica that joins others fetch the hottest prefixes. A lone one fetches only what requests ask for."""
        newcomer.warmed = True
        hottest = self._hot.hottest(newcomer.epoch) if len(self._links) > 1 else ()
        for keys, peer in self._balancer.warm_up(newcomer.replica, hottest):
            source = self._links.get(peer)
            newcomer.send(Prefetch(keys, source.address if source else None, newcomer.epoch))

    def _split(self, choices: list[Sequence], tickets: list[Ticket]) -> None:
        """Sends a prompt that has yet to run to a prefill replica, if the balancer finds the trip worth it.

        The choices that are to share its first ticket's replica wait for it. A request that was at a crash never goes,
        so that one which causes crashes cannot take the prefill replicas down again and again.
        """
        first, decoder = choices[0], self._links[tickets[0].replica]
        request, readers = first.request, self.able(first.request, self.readers.get(first.request.epoch, ()))
        if decoder.role == "prefill" or request.crashes or first.pool or not readers:
            return
        if any(each.started or each.prompt is not first.prompt for each in choices):
            return
        if reading := self._balancer.place_prefill(tickets[0], len(first.prompt), readers):
            waiting = [each for each, ticket in zip(choices, tickets, strict=True) if ticket.replica == decoder.replica]
            reader = self._links[reading.replica]
            prefill = Prefill(waiting, reader, reading, decoder, self._balancer)
            reader.begin_prefill(prefill, self._links.get(reading.peer))
