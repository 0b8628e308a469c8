"""Decides which models run when they do not all fit. It does no I/O, and is told the time.

Models that want room get it in the order in which they asked. The least recently used idle models stop to make it.
Two rules cover models that do not fit together:

- A model that has started keeps its room for a **turn**, which is a few times as long as its start took. So requests
  that alternate between two models are served in batches, and most of the time goes to serving. The turn ends
  early once the model has been idle for as long as a start takes.
- If a model is never idle, and another has waited for as long as its turn, it is **held**: its new requests wait, and
  it stops when its open ones have ended. So no model starves.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from shardline_cluster.sizing.budget import Footprint, total

TURN_STARTS = 4  # a turn lasts this many times as long as the model took to start
LEAST_TURN_SECONDS, MOST_TURN_SECONDS = 3.0, 120.0
LEAST_IDLE_SECONDS = 1.0  # whatever --scale-down-seconds says, so that a client's next request finds the model
MOST_SPARES = 3  # enough for a pipeline that embeds, reranks and answers


@dataclass(frozen=True, kw_only=True)
class Resident:
    """Describes one model at one moment."""

    id: str
    taken: Footprint
    wanted: Footprint  # beyond that
    wanted_since: float = 0.0
    on_demand: bool = True  # or else it always runs
    stoppable: bool = True  # false while an operation needs it, for example
    open: int = 0  # requests on its replicas
    waiting: int = 0  # requests in the router
    held: bool = False
    last_used: float = 0.0
    ready_since: float = math.inf
    start_seconds: float = 0.0
    idle_seconds: float = math.inf  # after which it stops though nothing needs its room

    @property
    def turn_seconds(self) -> float:
        return min(max(TURN_STARTS * self.start_seconds, LEAST_TURN_SECONDS), MOST_TURN_SECONDS)

    @property
    def idle(self) -> bool:
        return not self.open and (self.held or not self.waiting)

    def has_had_turn(self, now: float) -> bool:
        """Says whether it may be stopped. A start that nobody waits for any more has no turn."""
        if self.ready_since == math.inf:
            return self.idle
        unused = self.idle and now - self.last_used >= max(self.start_seconds, LEAST_TURN_SECONDS)
        return unused or now >= self.ready_since + self.turn_seconds


@dataclass
class Decision:
    """Names the models that get the room that they want, those that stop, and those whose new requests wait."""

    grant: list[str] = field(default_factory=list)
    stop: dict[str, bool] = field(default_factory=dict)  # true if another model needs its room
    hold: set[str] = field(default_factory=set)


def decide(now: float, budget: Footprint, models: Sequence[Resident]) -> Decision:
    """Returns what to do now. A stopped model's room is granted by a later call, once it is free."""
    decision = Decision()
    movable = [each for each in models if each.taken and each.on_demand and each.stoppable and not each.wanted]
    for each in movable:
        if not each.open and not each.waiting and now - each.last_used >= max(each.idle_seconds, LEAST_IDLE_SECONDS):
            decision.stop[each.id] = False
    movable.sort(key=lambda each: (not each.idle, not each.held, not each.has_had_turn(now), each.last_used))

    free = unpromised = budget - total(each.taken for each in models)
    for asker in sorted((each for each in models if each.wanted), key=lambda each: each.wanted_since):
        immovable = total(each.taken for each in models if each is asker or not each.on_demand)
        hopeless = asker.wanted.beyond(budget - immovable)  # which is left to Ray, whose cluster may grow
        if hopeless or not (asker.wanted.beyond(free) or asker.wanted.beyond(unpromised)):
            decision.grant.append(asker.id)
            free, unpromised = free - asker.wanted, unpromised - asker.wanted
            continue
        leaving = _make_room(asker.wanted, unpromised, movable)
        movable = [each for each in movable if each not in leaving]
        unpromised += total(each.taken for each in leaving)
        if not asker.wanted.beyond(unpromised):
            unpromised -= asker.wanted  # so that a later, smaller model does not take what is being freed
        for each in (each for each in leaving if each.has_had_turn(now)):
            if each.idle:
                decision.stop[each.id] = True
            elif each.held or now - asker.wanted_since >= each.turn_seconds:
                decision.hold.add(each.id)
    return decision


def count_spares(stopped: Sequence[int], running: Sequence[int] = ()) -> int:
    """Returns how many spare ranks to keep, given the `spare_ranks` of each model."""
    return max([min(sum(stopped), MOST_SPARES), *stopped, *running])


def _make_room(wanted: Footprint, free: Footprint, candidates: list[Resident]) -> list[Resident]:
    """Picks the earliest candidates that together make room, with none to spare. If all would not, it picks none."""
    chosen = list(candidates)
    if wanted.beyond(free + total(each.taken for each in chosen)):
        return []
    for last in reversed(candidates):
        if not wanted.beyond(free + total(each.taken for each in chosen if each is not last)):
            chosen.remove(last)
    return chosen
