"""A rank's life. Rank 0 leads: it takes the router's commands and runs the engine. The others follow its batches."""

import contextlib
from abc import ABC, abstractmethod
from queue import Empty, SimpleQueue

from torch import Tensor

from shardline_kernels.group import PEER_TIMEOUT_SECONDS, Group, SharedMemory
from shardline_kernels.ops import Batch
from shardline_workers.engine.engine import Engine
from shardline_workers.links import Link, Listener
from shardline_workers.protocol import Command
from shardline_workers.runner import Runner
from shardline_workers.spec import ReplicaSpec
from shardline_workers.weights.loader import OnProgress
from shardline_workers.wire import ROUTER, Rendezvous


class Rank(ABC):
    """Call `load`; once every rank has, `join`; once every rank has, `run`, which ends only by raising."""

    def __init__(self, spec: ReplicaSpec, rank: int, rendezvous: Rendezvous) -> None:
        self.rendezvous = rendezvous
        self._spec = spec
        self._group = Group(rendezvous.memory, rank, spec.weights.tp, spec.spin) if spec.weights.tp > 1 else None

    def load(self, on_progress: OnProgress) -> Runner:
        self._runner = Runner(self._spec, self._group, on_progress)
        return self._runner

    def join(self) -> None:
        self._runner.start()

    def run(self) -> None:
        try:
            self._serve()
        finally:
            self._abort()

    @abstractmethod
    def _serve(self) -> None: ...

    def _abort(self) -> None:
        if self._group:
            self._group.abort()


class Follower(Rank):
    def __init__(self, spec: ReplicaSpec, rank: int, rendezvous: Rendezvous) -> None:
        super().__init__(spec, rank, rendezvous)
        self._leader = Link.connect(rendezvous.address, rank)

    def _serve(self) -> None:
        with contextlib.closing(self._leader):
            for batch in self._leader.messages(bytes, self._spec.spin):
                self._runner.forward(Batch.from_bytes(batch))
        raise ConnectionError("lost its link to rank 0")


class Leader(Rank):
    def __init__(self, spec: ReplicaSpec, host: str) -> None:
        # An entry with no command says that a router's link has opened or closed.
        self._inbox: SimpleQueue[tuple[Link, Command | None] | Exception] = SimpleQueue()
        self._arrivals: SimpleQueue[Link] = SimpleQueue()
        self._followers: list[Link] = []
        self._router: Link | None = None
        self._memory = SharedMemory(spec.weights.tp)
        self._listener = Listener(host, self._read)
        super().__init__(spec, 0, Rendezvous(self._listener.address, self._memory.path))

    def join(self) -> None:
        self._followers = [self._arrivals.get(timeout=PEER_TIMEOUT_SECONDS) for _ in range(1, self._spec.weights.tp)]
        self._memory.close()
        super().join()

    def stop(self, reason: Exception) -> None:
        """Makes `run` raise `reason`. Any thread may call it."""
        self._inbox.put(reason)
        self._abort()

    def _serve(self) -> None:
        engine = Engine(self._spec, self._runner.backend, self._forward)
        try:
            while True:
                self._take_commands(engine)
                report = engine.step()
                if self._router:
                    with contextlib.suppress(OSError):  # its reader sees the same and says so
                        self._router.send(report)
        finally:
            self._listener.close()
            for link in filter(None, [self._router, *self._followers]):
                link.close()

    def _take_commands(self, engine: Engine) -> None:
        """Takes all that have arrived, and waits for one if there is nothing else to do."""
        wait = engine.idle
        with contextlib.suppress(Empty):
            while not isinstance(entry := self._inbox.get(wait), Exception):
                wait = False
                link, command = entry
                if command is not None and link is self._router:
                    engine.handle(command)
                elif command is None and (link.open or link is self._router):
                    self._switch_router(link if link.open else None, engine)
            raise entry

    def _switch_router(self, link: Link | None, engine: Engine) -> None:
        if self._router:
            self._router.close()
        self._router = link
        engine.reset()

    def _forward(self, batch: Batch) -> Tensor:
        if self._followers:
            data = batch.to_bytes()
            for follower in self._followers:
                follower.send(data)
        return self._runner.forward(batch)

    def _read(self, peer: int, link: Link) -> None:
        """Runs on each link's own thread."""
        if peer != ROUTER:
            self._arrivals.put(link)
            next(link.messages(bytes), None)  # a follower sends nothing, so this ends when it does
            self.stop(ConnectionError(f"lost its link to rank {peer}"))
            return
        self._inbox.put((link, None))
        try:
            for command in link.messages(Command):
                self._inbox.put((link, command))
        finally:
            link.close()
            self._inbox.put((link, None))
