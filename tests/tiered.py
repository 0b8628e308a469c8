"""A replica with tiers behind its cache, which other replicas can read blocks from."""

import time

from msgspec.structs import replace

from replicas import LocalReplica, make_spec
from shardline_core.kv_store.spec import KvStoreSpec
from shardline_core.messages import Load, Report
from shardline_core.settings import DeploymentSettings
from shardline_core.wire import REPLICA
from shardline_workers.engine.tiers import lookups, meter, transfer, writer
from shardline_workers.engine.tiers.backing import Backing
from shardline_workers.engine.tiers.peer import serve_peer
from shardline_workers.rank.links import Listener


class Tiered(LocalReplica):
    backing = None

    def __init__(self, model, host_gb=0.0, store=None, processes=False, **flags):
        kv_store = store and KvStoreSpec.of(DeploymentSettings(model=str(model), kv_store=str(store)))
        super().__init__(None, replace(make_spec(model, **flags), kv_host_gb=host_gb, kv_store=kv_store), processes)
        self._listener = Listener("127.0.0.1", self._serve)
        self.address = self._listener.address

    def __exit__(self, *_):
        self._listener.close()
        self.stop()
        self.close()

    def restart(self, spec=None):
        """As a new process would be, with only what the store has."""
        self.stop()
        super().restart(spec)
        self.backing = Backing(spec or self.spec)
        self.engine.connect(self.copier(), self.backing)
        self.backing.use(self.engine.tiers.space)
        self.backing.report_all()

    def stop(self):
        if self.backing:
            self.engine.close(60)
            self.backing.close()

    def stats(self, tier):
        return self.backing.stats()[tier]

    def announced(self):
        self.backing.announce(report := Report(Load()), 0)
        return report

    def own_sources(self, space):
        return self.engine.tiers.own_sources if space == self.engine.tiers.space else []

    def _serve(self, peer, link):
        assert peer == REPLICA
        serve_peer(link.channel(), self, self.backing.meters["peer"])
        link.close()


def wait_for_every_copy(monkeypatch):
    """A tiny model recomputes in no time, so on a busy machine no fetch would be worth waiting for."""
    for device in meter.SLACK_SECONDS:
        monkeypatch.setitem(meter.SLACK_SECONDS, device, 60)
    for module, names in (
        (transfer, ["GRACE_SECONDS", "STALL_SECONDS"]),
        (lookups, ["LEAST_SECONDS", "MOST_SECONDS"]),
        (writer, ["LAG_SECONDS", "SLOW_SECONDS"]),
    ):
        for name in names:
            monkeypatch.setattr(module, name, 60)


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)
