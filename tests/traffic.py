"""Requests whose answers show which weights gave them, and what those answers should be."""

import threading
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from itertools import count
from pathlib import Path

from replicas import LocalReplica
from serving import wait_until

# Long enough to be cached, and each has a prefix in common with the next.
PROMPTS = [list(range(100, 150 + 9 * index)) for index in range(4)]
TOKENS = 12


def ask(server, index=0, stream=False):
    """The weights version, the answer's logprobs, and how many of the prompt's tokens were cached."""
    options = {"stream": True, "stream_options": {"include_usage": True}} if stream else {}
    reply = server.client.completions.create(
        model=server.model,
        prompt=PROMPTS[index],
        max_tokens=TOKENS,
        temperature=0,
        logprobs=0,
        extra_body={"ignore_eos": True},
        **options,
    )
    chunks = list(reply) if stream else [reply]
    [version] = {chunk.system_fingerprint for chunk in chunks}
    logprobs = [each for chunk in chunks for choice in chunk.choices for each in choice.logprobs.token_logprobs]
    return version, logprobs, chunks[-1].usage.prompt_tokens_details.cached_tokens


def fresh_answers(model, **flags):
    """{version: each prompt's logprobs}, from ranks that have held nothing else."""
    replica = LocalReplica(model, **flags)
    answers = [replica.answer(prompt, max_tokens=TOKENS, temperature=0, logprobs=0) for prompt in PROMPTS]
    return {replica.spec.version: [[each.chosen for each in answer.logprobs] for answer in answers]}


def endless_stream(server, replica="r0"):
    """A request that runs on that replica until it is closed. The model needs 2^17 positions."""
    for seed in count():
        response = server.client.completions.with_raw_response.create(
            model=server.model, prompt=[seed] * 40, max_tokens=100_000, stream=True, extra_body={"ignore_eos": True}
        )
        if response.headers["X-Shardline-Replica"] == replica:
            return response.parse()
        response.parse().close()
    raise AssertionError


@contextmanager
def short_of_memory(server, folder=None):
    """Has a change drain, as on a GPU. `folder` holds the socket of the workers' forker.

    It leaves room for two replicas' tiny weights, of 39 MB each, but not for a KV cache of 2^17 tokens, of 151 MB.
    """
    file = Path(folder or server.env["XDG_STATE_HOME"], "free-memory")
    file.write_text(str(120_000_000))
    try:
        yield
    finally:
        file.unlink()


class Traffic:
    """Constant requests, for as long as it is entered. Leaving it raises the error of any that failed."""

    def __init__(self, server):
        self._server, self._ended = server, threading.Event()
        self.answers = defaultdict(list)  # by version: (the prompt's index, logprobs)

    def __enter__(self):
        self._pool = ThreadPoolExecutor(len(PROMPTS))
        self._users = [self._pool.submit(self._use, index) for index in range(len(PROMPTS))]
        return self

    def __exit__(self, *_):
        self._ended.set()
        self._pool.shutdown()
        self.check()

    def check(self):
        for user in self._users:
            if user.done():
                user.result()

    def _use(self, index):
        while not self._ended.wait(0.05):  # the pause leaves the cores to the change
            version, logprobs, _ = ask(self._server, index, stream=index % 2)
            self.answers[version].append((index, logprobs))


class Reader:
    """Reads an endless, seeded stream of two choices on a thread of its own. The model needs 2^17 positions."""

    def __init__(self, server, seed):
        extras = {"ignore_eos": True, "repetition_penalty": 1.1}
        options = {"n": 2, "logprobs": 2, "frequency_penalty": 0.2, "stop": [" the end of all"], "extra_body": extras}
        self._stream = server.client.completions.create(
            model=server.model, prompt=[100 + seed] * 40, seed=seed, max_tokens=30_000, stream=True, **options
        )
        self._choices, self._ended, self._pool = ([], []), threading.Event(), ThreadPoolExecutor(1)
        self._reading = self._pool.submit(self._read)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._ended.set()
        self._pool.shutdown(wait=False)

    def __len__(self):
        if self._reading.done():
            self._reading.result()
        return min(map(len, self._choices))

    def first(self, tokens):
        wait_until(lambda: len(self) >= tokens, 240)
        return [choice[:tokens] for choice in self._choices]

    def _read(self):
        with self._stream:
            for chunk in self._stream:
                [choice] = chunk.choices
                self._choices[choice.index].append((chunk.system_fingerprint, choice.text, choice.logprobs))
                if self._ended.is_set():
                    return


@contextmanager
def undisturbed(server):
    """Checks that no rank restarts and no stream moves during the block, or as the controller takes up work again."""

    def replicas():
        status = server.status()
        return status["failovers"], [[rank["pid"] for rank in each["ranks"]] for each in status["replicas"]]

    with Reader(server, 0) as reader:
        reader.first(4)
        before = replicas()
        yield reader
        server.admin.flush_cache()
        reader.first(len(reader) + 20)
        assert replicas() == before


def outlive(server, harm, streams=4, by="failovers"):
    """Checks that streams which are open during `harm` move, by that count, and go on as undisturbed ones do."""
    with ExitStack() as stack:
        readers = [stack.enter_context(Reader(server, seed)) for seed in range(streams)]
        for reader in readers:
            reader.first(4)
        before = server.status()[by]
        harm()
        wait_until(lambda: server.status()[by] > before)
        tokens = min(map(len, readers)) + 40
        disturbed = [reader.first(tokens) for reader in readers]
    for seed, answer in enumerate(disturbed):
        with Reader(server, seed) as reader:
            assert reader.first(tokens) == answer
    wait_until(lambda: not server.status()["open_requests"])
