"""Harms a server under load, at random. `make chaos` runs it.

It kills and stops ranks, the supervisor and one of two routers. It scales, changes the weights, deletes their sources
and cancels operations. Half of its users stream with `Client` from either router, and all else goes to the spared one.
The model has a prefill replica, and a KV store whose files it damages and deletes.
Beside that model it runs an embedder and an on-demand model, whose ranks it kills too, and it adds and removes a third.
It fails if a request does, if an answer is not the one that a quiet server gives for its weights, or if anything leaks.
"""

import contextlib
import shutil
import signal
import statistics
import tempfile
import threading
import time
from collections import Counter, defaultdict
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from functools import partial
from itertools import cycle
from pathlib import Path
from random import Random

import click
import psutil
import requests
from prometheus_client.parser import text_string_to_metric_families

from balancing import only_router
from other_models import OtherModels
from serving import Server, alive, command_of, wait_until
from shardline import Client, ClientError, OperationError
from stores import http_server
from tiny import write_servable_model

USERS, PROMPTS, TOKENS = 8, 6, 96
SALTS = 8  # so that the prompts overflow a KV cache, and some come back from the store
SCHEMES = ("none", "int8", "int4-32")
GROWTH_BYTES = 256 << 20  # the router keeps the last state's tokenizer too, and its allocator does not give all back
FLAT_BYTES = 16 << 20  # over the second half
WARM_SECONDS = 240  # in the second half of a shorter run, the router's caches are still filling


def answer(server, number, salt="", client=None):
    """The weights version, and each choice's text, logprobs and finish. The last prompts are long enough to split."""
    options = {"n": 1 + number % 2, "seed": number, "logprobs": 1, "presence_penalty": 0.3, "stop": ["qz"]}
    options |= {"model": server.model, "prompt": [500 + number] * (30 + 16 * number**2), "max_tokens": TOKENS}
    if client:
        chunks = client.stream("/v1/completions", cache_salt=salt, **options)
    else:
        stream = server.client.completions.create(stream=True, extra_body={"cache_salt": salt}, **options)
        chunks = (chunk.to_dict() for chunk in stream)
    versions, choices = set(), defaultdict(list)
    for chunk in chunks:
        versions.add(chunk["system_fingerprint"])
        [choice] = chunk["choices"]
        logprobs = map(float, choice["logprobs"]["token_logprobs"])
        choices[choice["index"]].append((choice["text"], *logprobs, choice["finish_reason"]))
    [version] = versions
    return version, repr(sorted(choices.items()))


class CountingClient(Client):
    def __init__(self, url, counts):
        super().__init__(url)
        self._counts = counts

    def _lines(self, path, key, body, headers=None, method=None):
        self._counts["tries to resume a stream"] += "Last-Event-ID" in (headers or {})
        return super()._lines(path, key, body, headers, method)


class Chaos:
    """A state is a model's folder, a scheme and a TP size."""

    def __init__(self, server, seed, other_model, scratch):
        self._server, self._seed, self._source, self._scratch = server, seed, server.model, Path(scratch)
        self._sources = [server.model, other_model or server.model]
        self._states = {server.status()["version"]: self.state()}  # by the versions that changes have ended on
        self._abandoned = set()  # the states that changes aimed at before they rolled back
        self._open = {}  # by user: how many signals had been sent when its open request began
        self._change_marks = 0  # it is odd while an operation may change the weights
        self.ended, self.counts = threading.Event(), Counter()
        self.answers = defaultdict(set)  # by version: the prompts' numbers, each with an answer

    def use(self, user, any_router=None):
        random, client = Random(self._seed + user), any_router and CountingClient(any_router, self.counts)
        while not self.ended.wait(random.uniform(0, 0.3)):
            self._open[user] = self.counts["signals"]
            salt, marks = str(random.randrange(SALTS)), self._change_marks
            try:
                version, text = answer(self._server, number := random.randrange(PROMPTS), salt, client)
            except ClientError as error:
                assert "began on other weights" in str(error) and (marks % 2 or marks != self._change_marks), error
                self.counts["streams that lost both their router and their weights"] += 1
                continue
            finally:
                del self._open[user]
            self.answers[version].add((number, text))
            self.counts["replies"] += 1

    def harm(self):
        random = Random(self._seed)
        while not self.ended.wait(random.expovariate(1 / 20) if self.counts["signals"] else 1):
            if any(self.counts["signals"] - began >= 2 for began in list(self._open.values())):
                continue  # the router would rightly take a request that meets a third crash for the cause of all three
            if pids := [rank["pid"] for replica in self._server.status()["replicas"] for rank in replica["ranks"]]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    victim = psutil.Process(random.choice(pids))
                    victim.send_signal(random.choice([signal.SIGKILL, signal.SIGKILL, signal.SIGSTOP]))
                    self.counts["signals"] += 1

    def harm_the_supervisor(self):
        random, signals = Random(self._seed - 1), cycle([signal.SIGKILL, signal.SIGSTOP, signal.SIGKILL])
        while not self.ended.wait(random.uniform(10, 40)):
            number = next(signals)
            with contextlib.suppress(psutil.NoSuchProcess, ValueError):  # it is restarting
                self._server.controller().send_signal(number)
                self.counts["supervisor kills" if number == signal.SIGKILL else "supervisor stops"] += 1

    def harm_a_router(self):
        random = Random(self._seed - 3)
        signals = cycle([signal.SIGKILL, signal.SIGSTOP, signal.SIGKILL, signal.SIGTERM, signal.SIGKILL])
        while not self.ended.wait(random.uniform(3, 25)):
            number = next(signals)
            wait_until(lambda: self._server.status()["routers"][1]["up"])
            with contextlib.suppress(psutil.NoSuchProcess):
                psutil.Process(self._server.status()["routers"][1]["pid"]).send_signal(number)
                self.counts["router kills" if number == signal.SIGKILL else "other signals to routers"] += 1

    def harm_the_store(self, folder):
        random = Random(self._seed - 2)
        while not self.ended.wait(random.uniform(0, 2)):
            with contextlib.suppress(FileNotFoundError, IndexError):  # it was evicted, or nothing is stored yet
                file = random.choice([each for each in folder.rglob("*") if each.is_file() and each.stat().st_size])
                data = bytearray(file.read_bytes())
                data[at := random.randrange(len(data))] ^= 1
                harmed = random.choice([data, data[:at], None])
                file.unlink() if harmed is None else file.write_bytes(harmed)
                self.counts["stored blocks damaged"] += 1

    def change(self):
        random, admin = Random(self._seed), self._server.admin
        state = before = self.state()
        while not self.ended.wait(random.uniform(0, 3)):
            source, scheme, tp = state
            other = random.choice([each for each in SCHEMES if each != scheme]), random.choice(self._sources)
            operation, arguments, target = random.choice(
                [
                    (admin.quantize, [other[0]], (source, other[0], tp)),
                    (admin.load, [other[1]], (other[1], scheme, tp)),
                    (admin.reshard, [3 - tp], (source, scheme, 3 - tp)),
                    (admin.scale, [random.randint(1, 3)], None),
                    *[(admin.rollback, [], before)] * bool(self.counts["changes"]),
                ]
            )
            with tempfile.TemporaryDirectory(dir=self._scratch) as folder:  # a trainer deletes what it has had loaded
                if operation == admin.load:
                    arguments = [shutil.copytree(other[1], Path(folder, "model"))]
                self._change_marks += bool(target)
                done = self.finish(operation(*arguments, wait=False), random.random() < 0.25, random)
                self._change_marks += bool(target)
            if done and target:
                assert self._states.setdefault(done.version, target) == target
                state, before, self._source = target, state, target[0]
                self.counts["changes"] += 1
                self.counts["deleted sources"] += operation == admin.load
            elif target:
                self._abandoned.add(target)
            self.counts["scalings"] += bool(done and not target)
            if random.random() < 0.2:
                random.choice([self._cancel_a_trickle, self._cancel_a_save])(random)

    def finish(self, operation, cancel, random):
        """Returns the operation if it took effect."""
        admin = self._server.admin
        if cancel:
            time.sleep(random.expovariate(1 / 0.3))
            try:
                admin.cancel(operation.id, wait=False)
            except ClientError as error:
                assert error.status == 409, error
        try:
            return admin.wait(operation.id)
        except OperationError as error:
            code = error.operation.error.code
            assert code in ("operation_failed", "conflict", *["cancelled"] * cancel), error
            self.counts["cancelled operations" if code == "cancelled" else "operations that a signal rolled back"] += 1

    def _cancel_a_trickle(self, random):
        with http_server(self._source) as files:
            files.trickle, files.only = True, ".safetensors"
            loading = self._server.admin.load(f"{files.url}/model.safetensors", wait=False)
            wait_until(lambda: files.stalled.is_set() or self._server.admin.operation(loading.id).error)
            assert not self.finish(loading, True, random)

    def _cancel_a_save(self, random):
        """Whatever a save that did not end has left, the next one takes its place."""
        target, cancel = self._scratch / "save", True
        while not self.finish(self._server.admin.save(target, wait=False), cancel, random):
            cancel = False
        shutil.rmtree(target)

    def state(self):
        status = self._server.status()
        return self._source, status["quantize"], status["replicas"][0]["tp"]

    def reach(self, target):
        admin = self._server.admin
        for now, wanted, operation in zip(
            self.state(), target, [admin.load, admin.quantize, admin.reshard], strict=True
        ):
            if now != wanted:
                operation(wanted)
        self._source = target[0]

    def check_answers(self):
        """A version that no change ended on must have answered wholly as one of the abandoned states does."""
        unknown, quiet = self.answers.keys() - self._states.keys(), {}
        for state in sorted({*self._states.values(), *(self._abandoned if unknown else ())}, key=lambda it: it[::-1]):
            self.reach(state)
            quiet[state] = {(number, answer(self._server, number)[1]) for number in range(PROMPTS)}
        for version, seen in self.answers.items():
            states = self._abandoned if version in unknown else [self._states[version]]
            assert any(seen <= quiet[state] for state in states), f"version {version} did not answer as {states}"


def lasting(server):
    """The command, which may be the only router, and the first of several."""
    return {server.process, *(psutil.Process(each["pid"]) for each in server.status()["routers"][:1])}


def holdings(server):
    server.client.close()
    server.connect_client()
    status = server.status()
    replicas = [replica for model in status["models"] for replica in model["replicas"]]
    return {
        "models": len(status["models"]),
        "ranks": sum("RankActor" in command_of(process.pid) for process in filter(alive, server.family())),
        "requests": status["open_requests"],
        "retired versions": len(status["retired"]),
        "sequences": sum(replica["running"] + replica["waiting"] + replica["kv_use"] for replica in replicas),
        "weight bytes": sum(rank["weight_bytes"] for replica in replicas for rank in replica["ranks"]),
        "router files": sum(each.num_fds() for each in lasting(server)) // 16,  # Ray's channels come and go
    }


def transfers(server):
    """Counts the first model's requests and KV that moved."""
    counts = Counter({name: server.status()[name] for name in ("failovers", "handovers")})
    names = {"split_prompts": "split prompts", "kv_tier_read_tokens": "tokens from the {tier}"}
    names["kv_tier_faults"] = "faults of the {tier}"
    for family in text_string_to_metric_families(requests.get(f"{server.url}/metrics").text):
        for sample in family.samples if (name := names.get(family.name.removeprefix("shardline_"))) else ():
            counts[name.format(**sample.labels)] += int(sample.value)
    return counts


def second_half_growth(sizes):
    """Compares the last two quarters by their lowest tenths, since a change holds a second tokenizer for a while."""
    third, fourth = sizes[len(sizes) // 2 : len(sizes) * 3 // 4], sizes[len(sizes) * 3 // 4 :]
    return 2 * int(statistics.quantiles(fourth, n=10)[0] - statistics.quantiles(third, n=10)[0])


def run(server, seed, seconds, least_events=1, other_model=None, several=False, store=None, any_router=None):
    with tempfile.TemporaryDirectory() as scratch:
        chaos = Chaos(server, seed, other_model, scratch)
        others = OtherModels(server, chaos, seed, scratch) if several else None
        return _run(server, chaos, others, store, any_router, seconds, least_events)


def _run(server, chaos, others, store, any_router, seconds, least_events):
    def resident():
        return sum(each.memory_info().rss for each in routers)

    replicas, sizes, routers = server.status()["min_replicas"], [], lasting(server)
    answer(server, 0)
    first, held, memory = chaos.state(), holdings(server), resident()
    deadline = time.monotonic() + seconds
    jobs = [chaos.harm, chaos.harm_the_supervisor, chaos.change, *(others.jobs if others else ())]
    jobs += [partial(chaos.harm_the_store, store)] if store else []
    jobs += [chaos.harm_a_router] if any_router else []
    with ThreadPoolExecutor(USERS + len(jobs)) as pool:
        threads = list(map(pool.submit, jobs))
        threads += [pool.submit(chaos.use, user, any_router if user % 2 else None) for user in range(USERS)]
        try:
            while time.monotonic() < deadline or not chaos.counts["signals"] or chaos.counts["changes"] < least_events:
                if wait(threads, 0.2, FIRST_EXCEPTION).done:
                    break
                sizes.append(resident())
        finally:
            chaos.ended.set()
    for thread in threads:
        thread.result()

    wait_until(lambda: _recovered(server))
    server.admin.scale(replicas)
    chaos.check_answers()
    chaos.reach(first)
    if others:
        others.settle()
    with contextlib.suppress(AssertionError):
        wait_until(lambda: all(now <= held[name] for name, now in holdings(server).items()), 30)
    assert not {name: (held[name], now) for name, now in holdings(server).items() if now > held[name]}
    growth = resident() - memory
    assert growth < GROWTH_BYTES
    counts = {**chaos.counts, **transfers(server), "MB of router growth": growth >> 20}
    if seconds >= WARM_SECONDS:
        late, course = second_half_growth(sizes), [size >> 20 for size in sizes[:: len(sizes) // 20]]
        assert late < FLAT_BYTES, f"the router grew by {late >> 20} MB in the second half. In MB, it went {course}"
        counts["MB of it in the second half"] = round(late / 2**20, 1)
    return Counter(counts)


def _recovered(server):
    """A rank that has just been signalled still counts as ready, but does not answer."""
    server.wait_until_ready()
    with contextlib.suppress(OperationError):
        answered = {row["replica"] for row in server.admin.rpc("memory").results}
        return len(answered) == len(server.status()["replicas"])


@click.command(help=__doc__)
@click.option("--seconds", default=600, show_default=True)
@click.option("--seed", default=0, show_default=True)
def main(seconds, seed):
    with tempfile.TemporaryDirectory() as folder:
        model, other = (write_servable_model(Path(folder, str(size)), hidden_size=size) for size in (72, 96))
        store = Path(folder, "kv")
        tiers = ["--prefill-replicas", 1, "--kv-store", store, "--kv-store-gb", 0.05, "--kv-host-gb", 0.002]
        with (
            Server(model, "--routers", 2, "--replicas", 2, "--kv-cache-tokens", 4096, *tiers) as server,
            only_router(shared := server.url, 1) as server.url,
        ):
            server.admin = Client(server.url, admin_key=server.admin_key)
            server.connect_client()
            try:
                counts = run(
                    server, seed, seconds, other_model=str(other), several=True, store=store, any_router=shared
                )
            except BaseException:
                click.echo(server.log, err=True)
                raise
    click.echo("Nothing was lost or leaked: " + ", ".join(f"{count:,} {name}" for name, count in counts.items()))


if __name__ == "__main__":
    main()
