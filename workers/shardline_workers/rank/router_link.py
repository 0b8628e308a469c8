"""Holds what rank 0 knows of one router: its sequences, and what it has been told."""

from msgspec.structs import replace

from shardline_core.messages import PAUSED, Cancel, Load, Output, Prefetch, Report, Submit
from shardline_workers.rank.links import Link

# Each router numbers its own sequences and requests. In the engine, the link's number stands above that many bits.
ID_BITS = 40


class RouterLink:
    """Translates between one router's ids and the engine's, and tracks that router's part in a pause."""

    def __init__(self, link: Link, number: int) -> None:
        self._link, self._base = link, number << ID_BITS
        self.sequences: set[int] = set()  # those that have not ended, by the engine's ids
        self._epoch: int | None = None  # these three are what it was last told
        self._held: set[int] = set()
        self._load: Load | None = None
        self._unacked = 0  # pauses that it has not acknowledged
        self._unacked_forced = 0  # how many of those were forced. It has failed what it sent before

    @property
    def paused(self) -> bool:
        """Says whether it can send no more requests."""
        return self._epoch == PAUSED and self._unacked == self._unacked_forced

    def acknowledge(self) -> None:
        self._unacked -= 1
        self._unacked_forced = max(0, self._unacked_forced - 1)

    def translate(self, command: Submit | Prefetch | Cancel) -> Submit | Prefetch | Cancel | None:
        """Returns the command with the engine's ids, or None if it was sent before a forced pause was heard of."""
        if self._unacked_forced:
            return None
        if isinstance(command, Prefetch):
            return command
        if isinstance(command, Cancel):
            self.sequences.discard(sequence := self._base + command.id)
            return Cancel(sequence)
        self.sequences.add(sequence := self._base + command.id)
        return replace(command, id=sequence, request=self._base + command.request)

    def send(self, news: Report, outputs: list[Output], epoch: int, context: int | None, held: set[int]) -> None:
        """Sends what is for every router, with this one's outputs, unless none of it is new to this one."""
        report = replace(news, outputs=outputs)
        for output in outputs:
            if output.finish:
                self.sequences.discard(output.id)
            output.id -= self._base
        if self._epoch != epoch:
            report.epoch, report.context, self._epoch = epoch, context, epoch
            self._unacked += epoch == PAUSED
        if self._held != held:
            report.held, self._held = list(held), held
        if report.forced:
            self._unacked_forced = self._unacked
            self.sequences.clear()
        if self.sequences or not self._load or report != Report(self._load):  # its queue waits are timed by the steps
            self._load = report.load
            self._link.post(report)
