"""The other models of a server that `chaos` harms. Each must answer as it did when all was quiet."""

import contextlib
import signal
from functools import partial
from pathlib import Path
from random import Random

import openai
import psutil
import pytest

from serving import wait_until
from shardline import OperationError
from tiny import write_servable_model

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
TEXTS = [f"Passage {number} is about{' cats and dogs' * number**2}." for number in range(6)]
PROMPTS = 3
SMALL = {"replicas": 1, "kv_cache_tokens": 1024}


class OtherModels:
    """Adds `embedder` and `on-demand`, whose ranks get signals, and adds and removes `guest`, whose ranks get none."""

    def __init__(self, server, chaos, seed, scratch):
        self._server, self._chaos, self._seed = server, chaos, seed
        self._small = write_servable_model(Path(scratch, "neighbour"), hidden_size=48)
        server.admin.add_model("embedder", EMBEDDER, replicas=1)
        server.admin.add_model("on-demand", self._small, **SMALL | {"replicas": "0:1"}, scale_down_seconds=2)
        self._vectors = [self._embed([text])[0] for text in TEXTS]
        self._answers = [self._answer("on-demand", number) for number in range(PROMPTS)]
        self.settle()
        self.jobs = [*(partial(self._use_embedder, user) for user in range(2)), self._use_on_demand, self._harm]
        self.jobs += [self._add_and_remove, self._use_guest]

    def settle(self):
        """Waits until the models hold what they did at first."""
        assert self._embed(TEXTS) == self._vectors
        wait_until(lambda: self._server.admin.status("on-demand")["status"] == "idle")

    def _embed(self, texts):
        return [each.embedding for each in self._server.client.embeddings.create(model="embedder", input=texts).data]

    def _answer(self, model, number):
        [choice] = self._server.client.completions.create(
            model=model, prompt=[700 + number] * 40, max_tokens=48, seed=number, logprobs=0
        ).choices
        return choice.text, choice.logprobs.token_logprobs

    def _check_answer(self, model, random):
        number = random.randrange(PROMPTS)
        assert self._answer(model, number) == self._answers[number], f"{model} answered otherwise"
        self._chaos.counts[f"replies of {model}"] += 1

    def _use_embedder(self, user):
        random = Random(f"{self._seed} embedder {user}")
        while not self._chaos.ended.wait(random.uniform(0, 1)):
            chosen = random.choices(range(len(TEXTS)), k=random.randint(1, 4))
            assert self._embed([TEXTS[each] for each in chosen]) == [self._vectors[each] for each in chosen]
            self._chaos.counts["replies of embedder"] += 1

    def _use_on_demand(self):
        """Its pauses are about as long as the model waits, so some requests come just as its replica goes."""
        random = Random(f"{self._seed} on-demand")
        while not self._chaos.ended.wait(random.choice([0, 0.1, random.uniform(1.5, 5)])):
            self._chaos.counts["starts on demand"] += self._server.admin.status("on-demand")["status"] == "idle"
            self._check_answer("on-demand", random)

    def _harm(self):
        """A model must answer between two signals, since a request may fail if it meets one crash after another."""
        random, replies = Random(f"{self._seed} harm"), {}
        while not self._chaos.ended.wait(random.expovariate(1 / 20)):
            name = random.choice(["embedder", "on-demand"])
            if replies.get(name) == self._chaos.counts[f"replies of {name}"]:
                continue
            replies[name] = self._chaos.counts[f"replies of {name}"]
            replicas = self._server.admin.status(name)["replicas"]
            for rank in (rank for replica in replicas for rank in replica["ranks"]):
                with contextlib.suppress(psutil.NoSuchProcess):
                    psutil.Process(rank["pid"]).send_signal(random.choice([signal.SIGKILL] * 2 + [signal.SIGSTOP]))
                    self._chaos.counts["signals to other models"] += 1

    def _use_guest(self):
        random = Random(f"{self._seed} guest")
        while not self._chaos.ended.wait(random.uniform(0, 0.3)):
            with contextlib.suppress(openai.NotFoundError):  # it is not there yet, or is being removed
                self._check_answer("guest", random)

    def _add_and_remove(self):
        random, admin, chaos = Random(f"{self._seed} models"), self._server.admin, self._chaos
        while not chaos.ended.wait(random.uniform(0, 5)):
            if random.random() < 0.2:
                with pytest.raises(OperationError):
                    admin.add_model("guest", self._small / "nothing")
            signals = self._supervisor_signals()
            if not chaos.finish(
                admin.add_model("guest", self._small, **SMALL, wait=False), random.random() < 0.25, random
            ):
                assert not self._has_guest(), "an add that failed left its model"
                continue
            chaos.ended.wait(random.uniform(0, 20))
            self._check_answer("guest", random)
            guest = admin.status("guest")
            if signals == self._supervisor_signals():
                assert guest["failovers"] == guest["replicas"][0]["restarts"] == 0, "another's fault touched guest"
            while not chaos.finish(admin.remove_model("guest", wait=False), False, random):
                pass
            assert not self._has_guest()
            chaos.counts["models added and removed"] += 1

    def _has_guest(self):
        return any(model.id == "guest" for model in self._server.client.models.list())

    def _supervisor_signals(self):
        return self._chaos.counts["supervisor stops"] + self._chaos.counts["supervisor kills"]
