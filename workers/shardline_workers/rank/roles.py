"""Runs a rank's main loop. Rank 0 is the leader: it runs the engines, and takes requests and collective RPCs.

The followers read one ordered stream of its batches and RPCs, so every rank acts on an RPC between the same two steps.
In a pipeline the leader is in the last stage, and finishes the batches in flight before it passes an RPC on.
"""

import contextlib
import logging
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from concurrent.futures import CancelledError
from functools import partial
from queue import Empty, SimpleQueue

from torch import Tensor

from shardline_core.errors import SetupError, first_line
from shardline_core.messages import PAUSED, Command
from shardline_core.wire import COPIES, REPLICA, ROUTER, SUPERVISOR, Address
from shardline_kernels.ops import Batch
from shardline_kernels.sampling import Sampler
from shardline_workers.checkpoints.saves.local_weights import checksum
from shardline_workers.checkpoints.saves.writer import write_shard
from shardline_workers.engine.engine import Engine
from shardline_workers.engine.model_runner import BaseRunner
from shardline_workers.engine.pooler import Pooler
from shardline_workers.engine.tiers.backing import NEWS_SECONDS
from shardline_workers.engine.tiers.channel import Channel
from shardline_workers.engine.tiers.group import GroupCopier, RemoteCopier, serve_copies
from shardline_workers.engine.tiers.peer import serve_peer
from shardline_workers.rank import rpc
from shardline_workers.rank.endpoint import EngineEndpoint
from shardline_workers.rank.links import Link, Listener
from shardline_workers.rank.process_state import others_are_working
from shardline_workers.rank.quick_start import small_pages
from shardline_workers.rank.rendezvous import Rendezvous
from shardline_workers.rank.rpc import HEARTBEAT_SECONDS, Abort, Answer, Call, CallProgress, Heartbeat, Order, Reply
from shardline_workers.rank.shards import Job, Shards
from shardline_workers.vision.encoder import ImageEncoder

logger = logging.getLogger("shardline_workers.rpc.executor")  # a released name, which users' log filters may match

WELCOME = b""  # tells a follower that RPCs will now reach it
BACKGROUND_METHODS = (
    *(rpc.StageShard, rpc.StartShard, rpc.FetchAdapter, rpc.WriteShard),
    *(rpc.Checksum, rpc.FlushCache, rpc.Holdings),
)
ABORTED_SECONDS = 5.0  # how long `Holdings` waits for each aborted call, which may be stuck in a download


class Rank(ABC):
    """Executes RPCs, answers each exactly once, and sends heartbeats. It starts with no weights."""

    def __init__(self, rank: int, host: str) -> None:
        self._rank, self._host = rank, host
        self._rendezvous: dict[int, Rendezvous] = {}  # by epoch, of the TP group in which it is the first
        self._step_began: float | None = None
        self.was_spare = False  # then a request is waiting for it to start
        self._stepped = PAUSED  # the epoch of the latest batch
        self._shards = Shards(rank, host)
        self._jobs: dict[int, Job] = {}  # by the id of their call
        self._upstream: Link | None = None  # a follower's link to the leader, or the leader's to the supervisor

    def run(self) -> None:
        """Serves until something fails. It ends only by raising."""
        try:
            self._serve()
        finally:
            self._shards.abort()

    @abstractmethod
    def _serve(self) -> None: ...

    @contextlib.contextmanager
    def _stepping(self) -> Iterator[None]:
        self._step_began = time.monotonic()
        yield
        self._step_began = None

    def _connect_upstream(self, link: Link) -> None:
        self._upstream = link
        threading.Thread(target=self._send_heartbeats, args=[link], daemon=True).start()

    def _send_heartbeats(self, link: Link) -> None:
        with contextlib.suppress(OSError):
            while True:
                link.send(self._heartbeat())
                time.sleep(HEARTBEAT_SECONDS)

    def _heartbeat(self) -> Heartbeat:
        began, runner = self._step_began, self._shards.running.get(self._stepped)
        seconds = 0.0 if began is None else time.monotonic() - began
        rounds = runner.group.rounds if runner and runner.group else 0
        working = seconds > HEARTBEAT_SECONDS and others_are_working()
        if not (runner and (links := runner.links)):
            return Heartbeat(self._rank, seconds, rounds, working)
        return Heartbeat(self._rank, seconds, rounds + links.batches, working, runner.shard.stage, links.waiting)

    def _execute(self, order: Order) -> None:
        """Aborts a call, starts a slow one on a thread of its own, or runs a quick one now, between two steps."""
        if isinstance(order, Abort):
            for call_id, job in list(self._jobs.items()):
                if order.id in (call_id, None):
                    job.aborted.set()
            return
        job = self._jobs[order.id] = Job(partial(self._report_progress, order.id))
        if isinstance(order.method, BACKGROUND_METHODS):
            threading.Thread(target=self._run_call, args=[order, job], daemon=True).start()
        else:
            self._run_call(order, job)

    def _run_call(self, call: Call, job: Job) -> None:
        try:
            reply = Reply(call.id, self._rank, self._dispatch(call.method, job))
        except CancelledError:
            reply = Reply(call.id, self._rank, error="the call was aborted", secondary=True)
        except SetupError as error:
            reply = Reply(call.id, self._rank, error=str(error), refused=True)
        except Exception as error:
            logger.exception("A call failed")
            cause = f"{type(error).__name__}: {first_line(error)}"
            reply = Reply(call.id, self._rank, error=cause, secondary=isinstance(error, ConnectionError))
        self._jobs.pop(call.id, None)
        job.ended.set()
        self._answer(reply)

    def _dispatch(self, method: rpc.Method, job: Job) -> object:
        """Runs an RPC method and returns its result. `Leader` overrides it to add the methods that are rank 0's."""
        shards = self._shards
        match method:
            case rpc.OpenRendezvous(epoch, spec, spans):
                rendezvous = self._rendezvous[epoch] = Rendezvous(spec, self._host, spans)
                return rendezvous.uri
            case rpc.StageShard():
                return shards.stage(method, job)
            case rpc.ListenToStage(epoch):
                return shards.listen(epoch)
            case rpc.ConnectToStage(epoch, addresses):
                shards.connect(epoch, addresses)
            case rpc.Swap(epoch, overlap):
                with small_pages() if self.was_spare else contextlib.nullcontext():
                    shards.swap(epoch, overlap)
                self.was_spare = False
            case rpc.StartShard(epoch):
                shards.start(epoch)
            case rpc.Discard(keep):
                shards.discard(keep)
                for unused in self._rendezvous.keys() - keep - shards.group_epochs:
                    self._rendezvous.pop(unused).close()
            case rpc.FetchAdapter(adapter):
                shards.fetch_adapter(adapter, job)
            case rpc.HoldAdapters(adapters):
                shards.require_native().hold(adapters)
            case rpc.Tune(threads, spin):
                shards.tune(threads, spin)
            case rpc.WriteShard(request):
                runner = shards.require_native()
                return write_shard(request, runner.spec.weights, runner.layers, runner.backend, job.on_progress)
            case rpc.Checksum():
                runner = shards.require_native()
                return checksum(runner.layers, runner.backend)
            case rpc.Holdings():
                for aborted in [each for each in list(self._jobs.values()) if each.aborted.is_set()]:
                    aborted.ended.wait(ABORTED_SECONDS)
                return shards.holdings()
            case rpc.Memory():
                return shards.memory_use()
            case _:
                return None
        return shards.status()

    def _report_progress(self, call_id: int, stage: str, done: int, total: int) -> None:
        self._answer(CallProgress(call_id, self._rank, stage, done, total))

    def _answer(self, answer: Answer) -> None:
        with contextlib.suppress(OSError):  # the link's reader sees the error too
            if self._upstream:
                self._upstream.send(answer)


class Follower(Rank):
    """Runs the batches and the RPCs that the leader sends, in order."""

    def __init__(self, rank: int, host: str, leader: Address) -> None:
        super().__init__(rank, host)
        copies = Link.connect(leader, COPIES + rank).channel()
        copies.receive(bytes)  # rank 0 has this link before it can be asked for an engine
        threading.Thread(target=serve_copies, args=[copies, self._shards], daemon=True).start()
        self._leader = Link.connect(leader, rank)
        self._messages = self._leader.messages(bytes | rpc.Step | Order)
        if next(self._messages, None) != WELCOME:
            raise ConnectionError("rank 0 did not let it in")
        self._connect_upstream(self._leader)

    def _serve(self) -> None:
        with contextlib.closing(self._leader):
            for message in self._messages:
                if isinstance(message, rpc.Step):
                    self._stepped = message.epoch
                    with self._stepping():
                        self._shards.running[message.epoch].step(Batch.from_bytes(message.batch))
                else:
                    self._execute(message)
                    self._leader.spin = any(runner.spec.spin for runner in list(self._shards.running.values()))
        raise ConnectionError("lost its link to rank 0")


class Leader(Rank):
    """Runs the engine loop on rank 0, and relays its batches and the supervisor's RPCs to the followers."""

    def __init__(self, host: str) -> None:
        super().__init__(0, host)
        # The links' threads queue these for the main thread. A bare Link is a new router, and None is its end.
        self._inbox: SimpleQueue[Order | Link | tuple[Link, Command | None] | Exception] = SimpleQueue()
        self._endpoint = EngineEndpoint()
        self._followers: dict[int, Link] = {}  # while the TP size changes, some are outside the current group
        self._copy_links: dict[int, Channel] = {}  # each follower's second link
        self._drains: list[int] = []  # the ids of the Drain calls that wait for the last sequence to end
        self._supervised = threading.Lock()  # held while a supervisor's link is read
        self._listener = Listener(host, self._read)
        self.address = self._listener.address

    def stop(self, reason: Exception) -> None:
        """Makes `run` raise `reason`. Any thread may call it."""
        self._inbox.put(reason)
        self._shards.abort()

    def _serve(self) -> None:
        try:
            while True:
                self._empty_inbox()
                with self._stepping():
                    report = self._endpoint.step()
                self._endpoint.send(report)
                while self._drains and self._endpoint.drained:
                    self._answer(Reply(self._drains.pop(), self._rank))
        finally:
            self._listener.close()
            for link in filter(None, [*self._endpoint.links, self._upstream, *self._followers.values()]):
                link.close()
            for channel in self._copy_links.values():
                channel.close()
            self._endpoint.close()

    def _empty_inbox(self) -> None:
        """Handles all that has arrived. If no sequence needs a step, it first waits, until the tiers may have news."""
        wait = self._endpoint.idle
        while wait or not self._inbox.empty():
            wait = False
            try:
                entry = self._inbox.get(timeout=NEWS_SECONDS)
            except Empty:
                return
            match entry:
                case Exception():
                    raise entry
                case Call() | Abort():
                    self._relay(entry)
                case Link():
                    self._endpoint.connect(entry)
                case (link, command):
                    if command is None:
                        self._endpoint.disconnect(link)
                    else:
                        self._endpoint.handle(link, command)

    def broadcast(self, epoch: int, batch: Batch, ranks: Sequence[int]) -> None:
        """Sends one of an epoch's batches to some followers."""
        self._stepped = epoch
        if ranks:
            step = rpc.Step(epoch, batch.to_bytes())
            for rank in ranks:
                self._followers[rank].send(step)

    def _relay(self, order: Order) -> None:
        """Sends a call or an abort to the followers that it concerns, and then acts on it here."""
        if isinstance(order, Call) and not isinstance(order.method, BACKGROUND_METHODS):
            with self._stepping():
                for engine in self._endpoint.engines.values():
                    engine.empty_pipeline()
        for rank, follower in list(self._followers.items()):
            if isinstance(order, Abort) or rank in order.ranks:
                with contextlib.suppress(OSError):  # Ray tells the supervisor of a rank that has died
                    follower.send(order)
        if isinstance(order, Call) and 0 not in order.ranks:
            return
        if isinstance(order, Call) and isinstance(order.method, rpc.Drain):  # `_serve` answers it
            self._endpoint.pause(order.method.force)
            self._drains.append(order.id)
            return
        if isinstance(order, Call) and isinstance(order.method, rpc.FlushCache):  # `_dispatch` goes on, on a thread
            self._endpoint.flush_cache()
            if self._endpoint.backing:
                self._endpoint.backing.begin_flush()
        self._execute(order)

    def _dispatch(self, method: rpc.Method, job: Job) -> object:
        """Adds the leader's part to each RPC method: the engine and the router."""
        match method:
            case rpc.Swap(overlap=False):
                self._endpoint.keep(frozenset())
            case rpc.ServeRetired(epoch, unusable):
                self._open_engine(epoch, unusable)
                return self._shards.status()
            case rpc.Discard(keep):
                self._endpoint.keep(keep)
            case rpc.HoldAdapters(_, unusable):
                try:
                    return super()._dispatch(method, job)
                finally:
                    if (runner := self._shards.current) and (engine := self._endpoint.current):
                        _offer_adapters(engine, runner, unusable)
            case rpc.ResumeServing(epoch, unusable):
                self._drains.clear()
                self._open_engine(epoch, unusable)
                self._endpoint.resume(epoch)
            case rpc.FlushCache() if self._endpoint.backing:
                self._endpoint.backing.end_flush()
        return super()._dispatch(method, job)

    def _open_engine(self, epoch: int, unusable: dict[str, str]) -> None:
        """Gives a running shard an engine, unless it has one."""
        if epoch not in self._endpoint.engines:
            runner = self._shards.running[epoch]
            assert runner.copier
            ranks = self._shards.orders[runner]
            engine = Engine(runner.spec, GroupRunner(self, epoch, runner, ranks))
            others = [RemoteCopier(self._copy_links[rank], epoch) for rank in ranks[1:]]
            self._endpoint.add(epoch, engine, runner.spec, GroupCopier(runner.copier, others))
            _offer_adapters(engine, runner, unusable)

    def _read(self, peer: int, link: Link) -> None:
        """Reads one link until it closes. Each link has a thread of its own for this."""
        if COPIES < peer < 2 * COPIES:  # whichever thread makes a copy reads the reply
            channel = self._copy_links[peer - COPIES] = link.channel()
            with contextlib.suppress(OSError):
                channel.send(WELCOME)
            return
        with contextlib.closing(link):
            if peer == SUPERVISOR:
                self._read_supervisor(link)
            elif peer == ROUTER:
                self._read_router(link)
            elif peer == REPLICA:
                if backing := self._endpoint.backing:
                    serve_peer(link.channel(), self._endpoint, backing.meters["peer"])
            else:
                self._read_follower(peer, link)

    def _read_supervisor(self, link: Link) -> None:
        """Queues a supervisor's orders. The steps outlast it, and its calls are aborted before another's begin."""
        if self._upstream:  # its node may have vanished without closing the link
            self._upstream.close()
        with self._supervised:
            self._connect_upstream(link)
            for order in link.messages(Order):
                self._inbox.put(order)
            self._inbox.put(Abort(None))

    def _read_router(self, link: Link) -> None:
        link.expect_life()  # or a router whose node is lost would hold up every drain
        self._inbox.put(link)
        try:
            for command in link.messages(Command):
                self._inbox.put((link, command))
        finally:
            self._inbox.put((link, None))

    def _read_follower(self, rank: int, link: Link) -> None:
        """Passes a follower's answers to the supervisor, and stops the leader if a follower in use is lost."""
        self._followers[rank] = link
        with contextlib.suppress(OSError):
            link.send(WELCOME)
        for answer in link.messages(Answer):
            self._answer(answer)
        if rank < self._shards.ranks_in_use and self._followers[rank] is link:
            self.stop(ConnectionError(f"lost its link to rank {rank}"))


class GroupRunner:
    """Runs an epoch's batches on the `ranks` that hold its shards. It is that epoch's engine's `ModelRunner`."""

    def __init__(self, leader: Leader, epoch: int, runner: BaseRunner, ranks: Sequence[int]) -> None:
        self._leader, self._epoch, self._runner = leader, epoch, runner
        self._peers, self._earlier = ranks[1 : runner.shard.tp], ranks[runner.shard.tp :][::-1]

    def sampler(self) -> Sampler:
        return self._runner.sampler()

    def image_encoder(self) -> ImageEncoder:
        return self._runner.image_encoder()

    def pooler(self) -> Pooler:
        return self._runner.pooler()

    def feed(self, batch: Batch) -> None:
        self._runner.count_fed()
        self._leader.broadcast(self._epoch, batch, self._earlier)

    def await_stages(self) -> float:
        return self._runner.await_stages()

    def forward(self, batch: Batch) -> Tensor:
        self._leader.broadcast(self._epoch, batch, self._peers)
        return self._runner.step(batch)


def _offer_adapters(engine: Engine, runner: BaseRunner, unusable: dict[str, str]) -> None:
    engine.set_adapters([adapter.id for adapter in runner.spec.adapters], unusable)
