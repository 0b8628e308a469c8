"""The operation queue, over a controller that does nothing and a ledger in a dict."""

import asyncio
import pickle
from types import SimpleNamespace

import pytest

from shardline_cluster.control.operations import OperationQueue
from shardline_cluster.control.publisher import Publisher
from shardline_cluster.control.record import MAX_OPEN_OPERATIONS, QUEUED
from shardline_cluster.revision import Revision
from shardline_core.admin.commands import LoadModel, Rollback, Save, Submission, TakeOver, Wake
from shardline_core.errors import ApiError, SetupError


class IdleController:
    def __init__(self, ledger=None):
        self.revision, self.ledger = Revision(), ledger or {}
        self.publisher = Publisher(self)
        self.publisher.has_served = True
        self.queue = OperationQueue(self, SimpleNamespace(read=self.ledger.get, write=self.ledger.__setitem__))

    def describe(self):
        return SimpleNamespace(version="v1", progress=None, replicas=[])

    async def recover(self):
        pass

    async def perform(self, _):
        return [], {}


class StuckController(IdleController):
    def outcome_of(self, _):
        return None

    async def perform(self, _):
        await asyncio.Event().wait()


def test_a_cancel_outlasts_the_controller():
    async def scenario():
        first = StuckController()
        running, queued, last = (first.queue.submit(Submission(Wake(), None)).id for _ in range(3))
        await first.revision.until(lambda: first.queue.find(running).progress.stage == "checking")
        assert [first.queue.cancel(each, "ops", None).state for each in (running, queued)] == ["running", "failed"]
        second = StuckController(pickle.loads(pickle.dumps(first.ledger)))
        assert second.queue.cancel(running, "ops", None).state == "failed"  # Ray sends an open call again
        await second.revision.until(lambda: second.queue.find(last).progress.stage == "checking")
        return [each.error and each.error.code for each in second.queue.all()]

    assert asyncio.run(scenario()) == ["cancelled", "cancelled", None]


class GatedController(IdleController):
    """An operation on a source or target runs until the test gives its outcome. A rollback is counted."""

    def __init__(self):
        super().__init__()
        self.outcomes, self.rollbacks = asyncio.Queue(), 0

    def limit_retired(self, _):
        pass

    async def perform(self, command):
        if isinstance(command, Rollback):
            self.rollbacks += 1
        elif error := await self.cancellation.run(self.outcomes.get()):
            raise error
        return [], {}

    async def begin(self, *commands):
        first, *others = (self.queue.submit(Submission(command, None)).id for command in commands)
        await self.revision.until(lambda: self.queue.find(first).progress != QUEUED)
        return first, others[-1]


@pytest.mark.parametrize(
    ("rollbacks", "end", "performed"),
    [
        pytest.param([Rollback(force=True, drain_seconds=0)], "stuck", 0, id="forced"),
        pytest.param([Rollback(), Rollback(force=True, drain_seconds=0)], "stuck", 0, id="plain-then-forced"),
        pytest.param([Rollback(force=True)], "done", 1, id="done-in-time"),
        pytest.param([Rollback(force=True)], "failed", 0, id="failed-in-time"),
        pytest.param([Rollback()], "cancelled", 0, id="plain-behind-a-cancel"),
        pytest.param([Rollback()], "failed", 1, id="plain-behind-a-failure"),
    ],
)
def test_a_rollback_that_is_meant_for_an_open_load_goes_no_further_back(rollbacks, end, performed):
    async def scenario():
        controller = GatedController()
        load, rollback = await controller.begin(LoadModel(source="trickling"), *rollbacks)
        if end == "cancelled":
            controller.queue.cancel(load, None, None)
        elif end != "stuck":
            controller.outcomes.put_nowait(SetupError("it is damaged") if end == "failed" else None)
        ended, _ = await controller.queue.wait(rollback)
        assert (ended.state, controller.rollbacks) == ("done", performed)
        assert ended.summary == ({} if performed else {"undone": load})

    asyncio.run(scenario())


def test_a_forced_rollback_waits_for_a_save_and_cancels_what_is_stuck_behind_it(monkeypatch):
    async def scenario():
        controller = GatedController()
        _, rollback = await controller.begin(Save(target="slow"), Wake(), Rollback(force=True, drain_seconds=0))
        await asyncio.sleep(0.05)
        controller.outcomes.put_nowait(None)
        await controller.queue.wait(rollback)
        return [each.state for each in controller.queue.all()], controller.rollbacks

    monkeypatch.setattr("shardline_cluster.control.operations.FORCE_SECONDS", 0)
    assert asyncio.run(scenario()) == (["done", "failed", "done"], 1)


def test_a_new_router_takes_over_though_the_queue_is_full():
    async def scenario():
        queue = IdleController().queue
        for _ in range(MAX_OPEN_OPERATIONS):
            queue.submit(Submission(Wake(), None))
        with pytest.raises(ApiError, match="the limit"):
            queue.submit(Submission(Wake(), None))
        return await queue.wait(queue.submit(Submission(TakeOver(), "router")).id)

    operation, status = asyncio.run(scenario())
    assert (operation.kind, status) == ("resume", 200)


def test_the_ledger_keeps_no_password_of_an_operation_that_has_ended():
    async def scenario():
        controller = IdleController()
        command = LoadModel(source="https://me:a-password@127.0.0.1/model?signature=a-signature")
        await controller.queue.wait(controller.queue.submit(Submission(command, None)).id)
        return pickle.dumps(controller.ledger)

    ledger = asyncio.run(scenario())
    assert [text in ledger for text in (b"127.0.0.1/model", b"a-password", b"a-signature")] == [True, False, False]
