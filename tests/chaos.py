"""Kills and stops ranks, scales, and changes the weights, all at random and under load. `make chaos` runs it.

It fails if a request does, if an answer is not the one that a quiet server gives for its version, or if anything leaks.
"""

import contextlib
import signal
import tempfile
import threading
import time
from collections import Counter, defaultdict
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from pathlib import Path
from random import Random

import click
import psutil

from serving import Server, alive, command_of, wait_until
from shardline import OperationError
from tiny import write_servable_model

USERS, PROMPTS, TOKENS = 8, 6, 96
SCHEMES = ("none", "int8", "int4-32")
GROWTH_BYTES = 256 << 20  # the router keeps the last state's tokenizer too, and its allocator does not give all back


def answer(server, number):
    """The weights version, and each choice's text, logprobs and finish."""
    options = {"n": 1 + number % 2, "seed": number, "logprobs": 1, "presence_penalty": 0.3, "stop": ["qz"]}
    chunks = server.client.completions.create(
        model=server.model, prompt=[500 + number] * (30 + 20 * number), max_tokens=TOKENS, stream=True, **options
    )
    versions, choices = set(), defaultdict(list)
    for chunk in chunks:
        versions.add(chunk.system_fingerprint)
        [choice] = chunk.choices
        choices[choice.index].append((choice.text, *choice.logprobs.token_logprobs, choice.finish_reason))
    [version] = versions
    return version, repr(sorted(choices.items()))


class Chaos:
    def __init__(self, server, seed, other_model):
        self._server, self._seed, self._source = server, seed, server.model
        self._sources = [server.model, other_model or server.model]
        self._targets = []  # each state that a change has aimed at, as (source, scheme, TP size)
        self.ended, self.counts = threading.Event(), Counter()
        self.answers = defaultdict(set)  # by version and prompt

    def use(self, user):
        random = Random(self._seed + user)
        while not self.ended.wait(random.uniform(0, 0.3)):
            version, text = answer(self._server, number := random.randrange(PROMPTS))
            self.answers[version, number].add(text)
            self.counts["replies"] += 1

    def harm(self):
        random = Random(self._seed)
        while not self.ended.wait(random.expovariate(1 / 20) if self.counts["signals"] else 1):
            if pids := [rank["pid"] for replica in self._server.status()["replicas"] for rank in replica["ranks"]]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    victim = psutil.Process(random.choice(pids))
                    victim.send_signal(random.choice([signal.SIGKILL, signal.SIGKILL, signal.SIGSTOP]))
                    self.counts["signals"] += 1

    def change(self):
        random, admin = Random(self._seed), self._server.admin
        state = before = self.state()
        self._targets.append(state)
        while not self.ended.wait(random.uniform(0, 3)):
            source, scheme, tp = state
            other = random.choice([each for each in SCHEMES if each != scheme]), random.choice(self._sources)
            operation, arguments, target = random.choice(
                [
                    (admin.quantize, [other[0]], (source, other[0], tp)),
                    (admin.load, [other[1]], (other[1], scheme, tp)),
                    (admin.reshard, [3 - tp], (source, scheme, 3 - tp)),
                    (admin.scale, [random.randint(1, 3)], state),
                    *[(admin.rollback, [], before)] * bool(self.counts["changes"]),
                ]
            )
            self._targets.append(target)
            try:
                operation(*arguments)
            except OperationError as error:
                assert error.operation.error.code in ("operation_failed", "conflict"), error
                self.counts["changes that a signal rolled back"] += 1
                continue
            self.counts["scalings" if operation == admin.scale else "changes"] += 1
            state, before = (state, before) if operation == admin.scale else (target, state)
            self._source = state[0]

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
        for target in sorted(set(self._targets), key=lambda target: target[::-1]):
            self.reach(target)
            for number in range(PROMPTS):
                if seen := self.answers.pop((self._server.status()["version"], number), None):
                    assert seen == {answer(self._server, number)[1]}, (
                        f"prompt {number} was answered wrongly by {target}"
                    )
        assert not self.answers, f"answers came from unknown versions: {self.answers.keys()}"


def holdings(server):
    server.client.close()
    server.connect_client()
    status = server.status()
    return {
        "ranks": sum("RankActor" in command_of(process.pid) for process in filter(alive, server.family())),
        "requests": status["open_requests"],
        "sequences": sum(replica["running"] + replica["waiting"] + replica["kv_use"] for replica in status["replicas"]),
        "weight bytes": sum(rank["weight_bytes"] for replica in status["replicas"] for rank in replica["ranks"]),
        "router files": server.process.num_fds() // 16,  # Ray's channels come and go
    }


def run(server, seed, seconds, least_events=1, other_model=None):
    chaos, replicas = Chaos(server, seed, other_model), len(server.status()["replicas"])
    answer(server, 0)
    first, held, memory = chaos.state(), holdings(server), server.process.memory_info().rss
    deadline = time.monotonic() + seconds
    with ThreadPoolExecutor(USERS + 2) as pool:
        threads = [pool.submit(chaos.harm), pool.submit(chaos.change)]
        threads += [pool.submit(chaos.use, user) for user in range(USERS)]
        try:
            while time.monotonic() < deadline or not chaos.counts["signals"] or chaos.counts["changes"] < least_events:
                if wait(threads, 0.2, FIRST_EXCEPTION).done:
                    break
        finally:
            chaos.ended.set()
    for thread in threads:
        thread.result()

    wait_until(lambda: _recovered(server))
    server.admin.scale(replicas)
    chaos.check_answers()
    chaos.reach(first)
    with contextlib.suppress(AssertionError):
        wait_until(lambda: all(now <= held[name] for name, now in holdings(server).items()), 30)
    assert not {name: (held[name], now) for name, now in holdings(server).items() if now > held[name]}
    growth = server.process.memory_info().rss - memory
    assert growth < GROWTH_BYTES
    return chaos.counts | Counter({"failovers": server.status()["failovers"], "MB of router growth": growth >> 20})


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
        with Server(model, "--replicas", 2, "--kv-cache-tokens", 4096) as server:
            try:
                counts = run(server, seed, seconds, other_model=str(other))
            except BaseException:
                click.echo(server.log, err=True)
                raise
    click.echo("Nothing was lost or leaked: " + ", ".join(f"{count:,} {name}" for name, count in counts.items()))


if __name__ == "__main__":
    main()
