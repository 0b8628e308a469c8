"""The replica that `shardline.LLM` runs, with an engine that the test steps itself."""

from collections import defaultdict
from dataclasses import dataclass, field
from itertools import count

from shardline_cluster.model.resolve import resolve_model
from shardline_cluster.model.specs import replica_spec
from shardline_cluster.sizing.nodes import Share
from shardline_core.messages import Sampling, Submit
from shardline_core.settings import ModelSettings
from shardline_workers.engine.engine import Engine
from shardline_workers.rank import local


@dataclass
class Answer:
    tokens: list = field(default_factory=list)
    logprobs: list = field(default_factory=list)
    prompt_logprobs: list = field(default_factory=list)
    finish: str | None = None
    error: str | None = None
    cached_tokens: int | None = field(default=None, compare=False)
    accepted: int = field(default=0, compare=False)
    rejected: int = field(default=0, compare=False)

    def add(self, output):
        assert self.finish is None
        self.tokens += output.tokens
        self.logprobs += output.logprobs
        self.prompt_logprobs += output.prompt_logprobs
        self.accepted += output.accepted
        self.rejected += output.rejected
        self.finish, self.error = output.finish, output.error
        if output.cached_tokens is not None:
            self.cached_tokens = output.cached_tokens


def make_spec(model, threads=1, gpu=None, **flags):
    settings = ModelSettings(model=str(model), **{"kv_cache_tokens": 1024, "prefill_seconds": 0} | flags)
    return replica_spec(settings, resolve_model(settings), Share(1, threads, False, 16 << 30, gpu))


class LocalReplica(local.LocalReplica):
    def __init__(self, model, spec=None, processes=False, **flags):
        super().__init__(spec or make_spec(model, **flags), processes)
        self._ids = count()
        self.answers = defaultdict(Answer)
        self.restart()

    def restart(self, spec=None):
        """With an empty cache. `spec` may lower the limits."""
        self.engine = Engine(spec or self.spec, self)
        self.engine.set_adapters([adapter.id for adapter in self.runners[0].spec.adapters], {})

    def hold(self, *adapters):
        for runner in self.runners:
            for adapter in adapters:
                runner.fetch(adapter)
            runner.hold(adapters)
        self.engine.set_adapters([adapter.id for adapter in adapters], {})

    def submit(self, prompt, cache_salt="", adapter=None, submitted=(), **sampling):
        number, adapter = next(self._ids), adapter.id if adapter else ""
        request = Submit(number, list(prompt), Sampling(**sampling), cache_salt, adapter=adapter, **dict(submitted))
        self.engine.handle(request)
        return self.answers[number]

    def resume(self, prompt, answer, **sampling):
        """Goes on with an answer that another replica began."""
        self.answers[number := next(self._ids)] = answer
        scored = len(answer.prompt_logprobs)
        self.engine.handle(Submit(number, list(prompt), Sampling(**sampling), "", list(answer.tokens), scored))
        self.finish()

    def step(self):
        self.report = self.engine.step()
        for output in self.report.outputs:
            self.answers[output.id].add(output)

    def finish(self):
        while not self.engine.idle:
            self.step()

    def answer(self, prompt, **sampling):
        answer = self.submit(prompt, **sampling)
        self.finish()
        return answer

    def score(self, prompt):
        return [entry.chosen for entry in self.answer(prompt, max_tokens=0, score_prompt=True).prompt_logprobs]
