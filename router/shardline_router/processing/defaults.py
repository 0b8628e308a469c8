"""Fills in what a request leaves out, from the server's settings and the model's generation config."""

import json
import logging
import random
from typing import Any

import msgspec
from msgspec.structs import replace

from shardline_core.errors import SetupError
from shardline_core.messages import Sampling
from shardline_core.sampling import Tuning
from shardline_core.served import ServedModel
from shardline_core.settings import ServeSettings
from shardline_core.tokenizer.conversation import Conversation
from shardline_router.processing.request import Request

log = logging.getLogger(__name__)

_USUAL = Sampling(max_tokens=0)


class RequestDefaults:
    """Applies the settings that give defaults: for sampling, the chat template's variables, logprobs and seeds."""

    def __init__(self, settings: ServeSettings) -> None:
        self._settings = settings
        try:
            self._overrides = msgspec.convert(settings.override_generation_config, Tuning).given()
        except msgspec.ValidationError as error:
            raise SetupError(f"--override-generation-config is not valid: {error}.") from None
        self._seeds = None if settings.seed is None else random.Random(settings.seed)

    def vary_seeds(self, router: int) -> None:
        """Gives one of several routers seeds of its own, or else they would all draw the same samples."""
        if self._seeds:
            self._seeds.seed(f"{self._settings.seed} {router}")

    def apply(self, request: Request, model: ServedModel) -> Request:
        defaults: dict[str, Any] = self._sampling(model)
        prompts = (self.conversation(each) if isinstance(each, Conversation) else each for each in request.prompts)
        seed = None if request.seed == -1 and not self._settings.strict_requests else request.seed
        if self._seeds and seed is None:
            seed = self._seeds.getrandbits(64) if request.earlier_seed is None else request.earlier_seed
        unset = {name: defaults[name] for name in request.unset if name in defaults}
        processed = (request.logprobs_mode or self._settings.logprobs_mode) == "processed_logprobs"
        return replace(
            request,
            prompts=tuple(prompts),
            sampling=replace(request.sampling, processed_logprobs=processed, **unset),
            seed=seed,
        )

    def conversation(self, chat: Conversation) -> Conversation:
        return replace(chat, variables=self._settings.default_chat_template_kwargs | chat.variables)

    def announce(self, model: ServedModel) -> None:
        """Logs the sampling defaults that are not OpenAI's, and those of the model that go unused."""
        if used := _unusual(self._sampling(model)):
            log.info("Sampling defaults: %s", json.dumps(used))
        shipped = _unusual(
            {name: each for name, each in model.sampling_defaults.items() if name not in self._overrides}
        )
        if shipped and self._settings.generation_config != "auto":
            log.info(
                "The model ships the sampling defaults %s. --generation-config auto uses them", json.dumps(shipped)
            )

    def _sampling(self, model: ServedModel) -> dict[str, float]:
        return (model.sampling_defaults if self._settings.generation_config == "auto" else {}) | self._overrides


def _unusual(defaults: dict[str, float]) -> dict[str, float]:
    return {name: value for name, value in defaults.items() if value != getattr(_USUAL, name)}
