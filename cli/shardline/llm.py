"""Runs a model inside the caller's process, with the server's request handling, scheduler and kernels."""

import asyncio
import contextlib
import json
import os
import secrets
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import CancelledError, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from io import BytesIO
from typing import TYPE_CHECKING, Any, Literal, Self, SupportsIndex, TypeVar

import torch
from msgspec.structs import replace
from PIL import Image

from shardline.columns import Columns, input_column, plain, run_rows, with_results
from shardline.inputs.flags import from_keywords
from shardline_cluster.control.planner import DeploymentPlan
from shardline_cluster.control.startup import first_plan, pin_model
from shardline_cluster.model.specs import local_node
from shardline_cluster.state import ReplicaLimits
from shardline_core.body import Shape
from shardline_core.errors import ApiError, SetupError, first_line, invalid, quote
from shardline_core.images import as_seen
from shardline_core.messages import Cancel, Output, Submit
from shardline_core.settings import DEFAULT_MODEL, ServeSettings
from shardline_core.storage.memory_file import MemoryFile
from shardline_core.tokenizer.conversation import Conversation
from shardline_router.processing.defaults import RequestDefaults
from shardline_router.processing.grammar.checker import GrammarChecker
from shardline_router.processing.input import InputProcessor, TokenizedRequest
from shardline_router.processing.output import Delta, OutputProcessor
from shardline_router.processing.pooling import PoolingProcessor
from shardline_router.processing.prompt_images import check_takes_images
from shardline_router.processing.request import PoolingRequest, check_task
from shardline_router.processing.scores import Scores
from shardline_router.processing.tools.round_trip import check_tool_calls
from shardline_router.protocols.json_reader import read_json
from shardline_router.protocols.openai.schema import ChatBody, CompletionBody
from shardline_router.protocols.openai.translation import to_request
from shardline_router.protocols.pooling import translation
from shardline_router.protocols.pooling.schema import EmbeddingBody, RerankBody, ScoreBody
from shardline_router.protocols.validation import validate
from shardline_workers.checkpoints.formats.tensor_stream import NamedTensors, stream_pieces
from shardline_workers.engine.engine import Engine
from shardline_workers.engine.tiers.backing import Backing
from shardline_workers.rank.local import LocalReplica

if TYPE_CHECKING:
    from shardline_router.images.loader import ImageLoader

T = TypeVar("T")
S = TypeVar("S", bound=Shape)
Prompt = str | Iterable[int]
Messages = Iterable[Mapping[str, Any]]
Document = str | dict[str, Any]
LAST_WRITES_SECONDS = 10.0  # that it waits for the KV store, when it closes or changes its weights
_PART = 128  # inputs, so that even those of 32,768 tokens stay within the limit on a request


@dataclass(frozen=True)
class Result:
    """Holds one choice for one prompt. The lists of logprobs are empty unless the call asked for them."""

    text: str
    token_ids: list[int]  # with the stop token, if one ended it
    finish_reason: Literal["stop", "length", "tool_calls", "error"]
    prompt_token_ids: list[int]
    cached_tokens: int
    reasoning: str
    tool_calls: list[dict[str, Any]]  # in OpenAI's shape
    logprobs: list[float]  # of each of `token_ids`
    top_logprobs: list[dict[int, float]]  # the likeliest token ids at each of those places
    prompt_logprobs: list[float | None]  # with `echo` or by that name. Nothing predicts the first token, so it has None
    error: str | None


class Embedding(list[float]):
    """Holds one input's embedding. It is a list of floats, so numpy and torch make a matrix of several."""

    def __init__(self, values: Iterable[float], prompt_token_ids: list[int]) -> None:
        super().__init__(values)
        self.prompt_token_ids = prompt_token_ids

    @property
    def embedding(self) -> list[float]:
        """Gives the values as a plain list, under the name that they have in OpenAI's reply."""
        return list(self)


@dataclass(frozen=True)
class Ranked:
    """Holds one document of a ranking, with its place in the list that was given."""

    index: int
    relevance_score: float
    document: Document


class LLM:
    """Loads a model for offline inference. It takes the settings of `shardline serve`, and starts no server or Ray.

    A bad setting raises SetupError. A bad prompt or field raises ApiError, before any prompt of that call has run.
    """

    def __init__(self, model: str | os.PathLike[str] = DEFAULT_MODEL, **settings: Any) -> None:
        defaults = {"prefill_seconds": 0}  # no stream is waiting, so a prefill chunk may take as long as it needs
        given = replace(from_keywords(ServeSettings, defaults | settings), model=os.fspath(model))
        if given.replicas != "1" or given.ray_address or given.detach:
            raise SetupError("An LLM is one replica in this process. For replicas or Ray, use `shardline serve`.")
        self._defaults = RequestDefaults(given)
        self._images = _image_loader(given.allowed_media_domains) if given.allowed_media_domains else None
        nodes = [local_node(given.device, given.tp * given.pp)]
        self._planner, plan = first_plan(given, ReplicaLimits(1, 1), pin_model(given), nodes)
        self._name, self._lenient, self._closed = given.model_name, not given.strict_requests, False
        self._grammars, self._loop, self._loaded = (
            GrammarChecker(self._lenient),
            asyncio.Runner(),
            contextlib.ExitStack(),
        )
        # One thread does all the work, so any thread may call, and Ctrl-C never lands in the middle of a step.
        self._thread = ThreadPoolExecutor(1, "shardline")
        torch_threads = torch.get_num_threads()
        try:
            self._call(partial(self._load, plan), meanwhile=lambda: plan.tokenizer.vocabulary)
        except BaseException:
            self.close()  # the traceback keeps this object, and with it the GPUs that a second try needs
            raise
        finally:
            torch.set_num_threads(torch_threads)  # a rank lowers it, and the caller may be a trainer

    def generate(self, prompts: Prompt | Iterable[Prompt], **fields: Any) -> list[Result]:
        """Continues one prompt or many, each as text or token ids, with the fields of /v1/completions.

        The results are in the prompts' order, with `n` for each prompt.
        """
        batch = [[each] for each in _as_prompts(prompts, "prompt")]
        return self._call(partial(self._run, CompletionBody, "prompt", batch, fields))

    def chat(self, messages: Messages | Iterable[Messages], **fields: Any) -> list[Result]:
        """Answers one conversation or many, with the fields of /v1/chat/completions.

        A PIL image may stand in place of an image's URL.
        """
        batch = _as_batch(messages, "messages")
        conversations = [batch] if batch and isinstance(batch[0], Mapping) else batch
        return self._call(partial(self._run, ChatBody, "messages", conversations, fields))

    def embed(self, inputs: Prompt | Iterable[Prompt], **fields: Any) -> list[Embedding]:
        """Embeds one input or many, each as text or token ids, with the fields of /v1/embeddings."""
        tokenized = [
            self._tokenize(body.model, translation.embedding_request(body), start)
            for start, part in _parts(_as_prompts(inputs, "input"))
            for body in [_validated(EmbeddingBody, fields | {"input": part})]
        ]
        vectors = self._call(partial(self._pool, tokenized))
        prompts = (prompt.tokens for each in tokenized for prompt in each.prompts)
        return [Embedding(translation.floats(x).tolist(), ids) for x, ids in zip(vectors, prompts, strict=True)]

    def rerank(self, query: str, documents: Iterable[Document], **fields: Any) -> list[Ranked]:
        """Orders documents by their relevance to a query, the best first, with the fields of /v1/rerank."""
        given, tokenized, top_n = _as_batch(documents, "documents"), [], 0
        for start, part in _parts(given):
            body = _validated(RerankBody, fields | {"query": query, "documents": part})
            tokenized.append(self._tokenize(body.model, translation.rerank_request(body), start))
            top_n = body.top_n
        scores = translation.scores(self._call(partial(self._pool, tokenized)))
        return [Ranked(index, scores[index], given[index]) for index in translation.ranking(scores, top_n)]

    def score(self, text_1: str | Iterable[str], text_2: str | Iterable[str], **fields: Any) -> list[float]:
        """Scores one query with each document, or two lists pair by pair, with the fields of /v1/score."""
        queries, documents, task = _as_batch(text_1, "text_1"), _as_batch(text_2, "text_2"), self._model.task
        translation.check_pairs(queries, documents, "text_1")
        bodies, tokenized = [], []
        for start, part in _parts(documents):
            asking = queries if len(queries) == 1 else queries[start : start + len(part)]
            bodies.append(body := _validated(ScoreBody, fields | {"text_1": asking, "text_2": part}))
            tokenized.append(self._tokenize(body.model, translation.score_request(body, task), start))
        vectors = [self._call(partial(self._pool, [each])) for each in tokenized]
        return [
            x for body, each in zip(bodies, vectors, strict=True) for x in translation.pair_scores(body, each, task)
        ]

    def update_weights(self, named_tensors: NamedTensors) -> str:
        """Takes a trainer's weights, as `named_parameters()` or `state_dict()` gives them, and returns their version.

        It raises SetupError and changes nothing if a tensor is missing, unknown, of the wrong shape or not finite.
        """
        torch_threads = torch.get_num_threads()
        try:
            with MemoryFile.create() as memory:
                for piece in stream_pieces(named_tensors):
                    memory.write(piece)
                self._call(partial(self._update, memory))
        finally:
            torch.set_num_threads(torch_threads)
        return self.version

    @property
    def version(self) -> str:
        """Gives the weights version, which a server's replies have as `system_fingerprint`."""
        return self._model.version

    def __call__(self, batch: Mapping[str, Any], column: str | None = None, **fields: Any) -> Columns:
        """Adds the model's results to a batch of columns, which makes the class one for Ray Data's `map_batches`."""
        task = self._model.task
        cells = list(map(plain, batch[input_column(batch, task, column)]))
        if task == "rerank":
            cells = list(zip(map(plain, batch[input_column(batch, task, "query")]), cells, strict=True))
        chats = any(isinstance(each, list) and each and isinstance(each[0], Mapping) for each in cells)

        def run(some: list[Any]) -> list[Any]:
            if task == "rerank":
                return self.score([query for query, _ in some], [document for _, document in some], **fields)
            return (self.embed if task == "embed" else self.chat if chats else self.generate)(some, **fields)

        return with_results(batch, run_rows(run, cells, fields), task)

    def close(self) -> None:
        """Frees the model, once any running call has ended."""
        if self._closed:
            return
        self._closed = True
        try:
            unloading = self._thread.submit(self._unload)
        except RuntimeError:  # Python is exiting, and has ended the thread. The replica closes itself
            return
        self._thread.shutdown()
        unloading.result()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _call(self, work: Callable[[threading.Event], T], meanwhile: Callable[[], object] = object) -> T:
        """Runs `work` on the engine's thread. Its argument is set if the caller stops waiting."""
        if self._closed:
            raise SetupError("This LLM has been closed. Make a new one.")
        abandoned = threading.Event()
        try:
            working = self._thread.submit(work, abandoned)
            meanwhile()
            return working.result()
        finally:
            abandoned.set()

    def _load(self, plan: DeploymentPlan, abandoned: threading.Event) -> None:
        replica = LocalReplica(plan.desired.spec, on_progress=lambda *_: _stop_if(abandoned))
        self._replica, self._next_id = self._loaded.enter_context(replica), 0
        for why in replica.runners[0].unusable_adapters.values():
            raise SetupError(why)
        self._backing = self._loaded.enter_context(contextlib.closing(Backing(replica.spec)))
        self._serve(plan)

    def _serve(self, plan: DeploymentPlan) -> None:
        """Starts an engine on the weights that the replica runs, with the context length that it has room for."""
        spec = self._replica.spec
        self._plan, self._model = plan, plan.served.shortened(spec.max_model_len)
        self._engine = local_engine(self._replica, self._backing)

    def _update(self, memory: MemoryFile, abandoned: threading.Event) -> None:
        plan = self._planner.carry_adapters(self._plan, self._planner.update(self._plan, memory.path))
        with self._replica.staging(plan.desired.spec):
            _stop_if(abandoned)
            while not self._engine.idle:  # on a GPU, a step may still be in flight
                self._engine.step()
            self._engine.close(LAST_WRITES_SECONDS)
            del self._engine  # on a GPU it holds memory that a new KV cache needs
            try:
                self._replica.swap()
                self._plan = plan
            finally:
                self._serve(self._plan)

    def _unload(self) -> None:
        if engine := vars(self).pop("_engine", None):
            engine.close(LAST_WRITES_SECONDS)
        self._loaded.close()
        if self._images:
            self._images.close()
        vars(self).pop("_backing", None)
        vars(self).pop("_replica", None)
        self._loop.get_loop().call_soon(self._grammars.close)  # it needs a running loop, which closing gives it
        self._loop.close()

    def _run(
        self,
        shape: type[CompletionBody | ChatBody],
        key: str,
        prompts: list[Any],
        fields: dict[str, Any],
        abandoned: threading.Event,
    ) -> list[Result]:
        """Makes a request of each prompt, and steps the engine until all of their choices have ended."""
        requests = []
        for index, prompt in enumerate(prompts):
            _stop_if(abandoned)
            try:
                requests.append(self._process(shape, fields | {key: prompt}))
            except ApiError as error:
                error.add_note(f"This is about prompt {index} of the call, counting from 0.")
                raise
        choices = [_Choice(each, choice) for each in requests for choice in range(each.choices)]
        running = dict(enumerate(choices, self._next_id))
        self._next_id += len(choices)
        try:
            for number, choice in running.items():
                self._engine.handle(choice.submit(number))
            while running:
                _stop_if(abandoned)
                for output in self._engine.step().outputs:
                    if output.id in running and running[output.id].advance(output):
                        del running[output.id]
                        self._engine.handle(Cancel(output.id))  # a stop string ends it before the engine knows
        finally:
            for number in running:
                self._engine.handle(Cancel(number))
        return [choice.result() for choice in choices]

    def _tokenize(self, name: str | None, request: PoolingRequest, start: int) -> TokenizedRequest:
        """Checks and tokenizes the part of a call that begins with its input number `start`."""
        model = self._model.pick(name or "", self._name)
        check_task(model, name or self._name, request.task)
        try:
            return PoolingProcessor(model, request).process()
        except ApiError as error:
            if start:
                error.add_note(f"Add {start} to an index in this message.")
            raise

    def _pool(self, requests: list[TokenizedRequest], abandoned: threading.Event) -> list[bytes]:
        """Steps the engine until it has given each prompt's vector."""
        first, vectors = self._next_id, dict[int, bytes]()
        try:
            for request in requests:
                for prompt in request.prompts:
                    submit = Submit(self._next_id, prompt.tokens, prompt.sampling, request.cache_salt, request=first)
                    self._next_id += 1
                    self._engine.handle(replace(submit, adapter=request.model.adapter, pool=prompt.pool))
            while len(vectors) < self._next_id - first:
                _stop_if(abandoned)
                for output in self._engine.step().outputs:
                    if output.id >= first and output.finish == "error":
                        raise ApiError(500, "generation_failed", f"Input {output.id - first} failed: {output.error}")
                    if output.id >= first and output.vector:
                        vectors[output.id] = output.vector
        finally:
            for number in set(range(first, self._next_id)) - vectors.keys():
                self._engine.handle(Cancel(number))
        return [vectors[number] for number in sorted(vectors)]

    def _process(self, shape: type[CompletionBody | ChatBody], fields: dict[str, Any]) -> TokenizedRequest:
        """Validates and tokenizes a request as the router does, and compiles its grammar."""
        files: dict[str, bytes] = {}
        body = _validated(shape, fields, files)
        if body.stream:
            raise invalid("stream", "An LLM returns whole results. To stream, use `shardline serve`.")
        model = self._model.pick(body.model or "", self._name)
        check_task(model, body.model or self._name, "generate")
        asked = self._defaults.apply(to_request(body, self._lenient), model)
        if isinstance(chat := asked.prompts[0], Conversation):
            check_tool_calls(model.tokenizer)
            check_takes_images(model, chat)
            asked = replace(asked, prompts=(self._load_images(chat, files),))
        elif files:
            raise invalid(None, "Only `chat` takes images.")
        request = InputProcessor(model).process(asked)
        if request.spec:
            request.grammar = self._loop.run(self._grammars.compile(request.spec, model.lexicon))
        return request

    def _load_images(self, chat: Conversation, files: dict[str, bytes]) -> Conversation:
        if files.keys() - {image.url for image in chat.images}:
            raise invalid("messages", 'A PIL image goes in a part of its own: {"type": "image", "image": picture}.')
        images = tuple(replace(image, data=files.get(image.url, b"")) for image in chat.images)
        if not images:
            return chat
        self._images = self._images or _image_loader(None)
        with contextlib.ExitStack() as held:  # the caller chooses how many prompts a call holds
            return self._loop.run(self._images.load(replace(chat, images=images), held))


class _Choice:
    """Collects the output of one sequence."""

    def __init__(self, request: TokenizedRequest, index: int) -> None:
        self._request, self._index = request, index
        self._prompt = request.prompts[0]
        self._processor = OutputProcessor(index, self._prompt, request.stop, request.model.tokenizer.vocabulary)
        self._deltas = [Delta(index, "")]
        self._error: str | None = None

    def submit(self, number: int) -> Submit:
        request, model = self._request, self._request.model
        sampling = request.sampling(self._prompt, self._index)
        submit = Submit(number, self._prompt.tokens, sampling, request.cache_salt, priority=request.priority)
        submit = replace(submit, images=self._prompt.images, prediction=request.prediction)
        return replace(submit, adapter=model.adapter, lexicon=model.lexicon if sampling.grammar else None)

    def advance(self, output: Output) -> bool:
        """Adds an output, and returns whether the sequence has ended."""
        if output.finish == "error":
            self._error = f"Generation failed: {output.error}"
        elif delta := self._processor.advance(output):
            self._deltas.append(delta)
        return self._processor.finished or self._error is not None

    def result(self) -> Result:
        whole, tokens = Delta.joined(self._deltas), self._processor.tokens
        generated = [each.logprobs for each in whole.scored if each.logprobs]
        prompt = scores.scores if (scores := self._prompt.scores) and scores.complete else Scores()
        return Result(
            text=whole.text,
            token_ids=tokens,
            finish_reason=whole.finish or "error",
            prompt_token_ids=self._prompt.tokens,
            cached_tokens=self._processor.cached_tokens,
            reasoning=whole.reasoning,
            tool_calls=_tool_calls(whole),
            logprobs=[each.chosen for each in generated],
            top_logprobs=[dict(each.top) for each in generated],
            prompt_logprobs=[each.logprobs.chosen if each.logprobs else None for each in prompt],
            error=self._error,
        )


def local_engine(replica: LocalReplica, backing: Backing) -> Engine:
    """Makes an engine for the weights and adapters that a replica in this process runs, with any tiers of KV."""
    engine = Engine(replica.spec, replica)
    if backing.host or backing.store:
        engine.connect(replica.copier(), backing)
    if engine.tiers:
        backing.use(engine.tiers.space)
    engine.set_adapters([adapter.id for adapter in replica.spec.adapters], {})
    return engine


def _image_loader(domains: str | None) -> "ImageLoader":
    from shardline_router.images.loader import ImageLoader  # aiohttp is slow to import, and most callers need none

    return ImageLoader(domains)


def _tool_calls(whole: Delta) -> list[dict[str, Any]]:
    if not whole.calls:
        return []
    from shardline_router.protocols.openai.replies import tool_call  # this imports aiohttp too

    return list(map(tool_call, whole.calls))


def _stop_if(abandoned: threading.Event) -> None:
    if abandoned.is_set():
        raise CancelledError


def _as_batch(given: object, field: str) -> list[Any]:
    if not isinstance(given, Iterable):
        raise invalid(field, f"Invalid {field}: expected one or a list; got {quote(given)}.")
    return [given] if isinstance(given, str | bytes | Mapping) else list(given)


def _as_prompts(given: object, field: str) -> list[Any]:
    """Lists the prompts, of which there is one if `given` holds token ids."""
    batch = _as_batch(given, field)
    is_one = batch and isinstance(first := batch[0], SupportsIndex) and not getattr(first, "ndim", 0)
    return [batch] if is_one else batch


def _parts(items: list[Any]) -> Iterator[tuple[int, list[Any]]]:
    """Cuts a call into requests, each with its first item's index."""
    return ((start, items[start : start + _PART]) for start in range(0, len(items), _PART))


def _validated(shape: type[S], fields: dict[str, Any], files: dict[str, bytes] | None = None) -> S:
    """Checks a call's fields as the router checks a body."""
    try:
        text = json.dumps(fields, default=partial(_as_json, {} if files is None else files))
    except (TypeError, ValueError) as error:
        raise invalid(None, f"A request's fields must be JSON values: {error}.") from None
    return validate(read_json(text.encode()), shape)


def _as_json(files: dict[str, bytes], value: Any) -> Any:
    """Converts an array, a tensor, a range or an iterator for JSON. A PIL image becomes the name of one of `files`."""
    if isinstance(value, Image.Image):
        try:
            as_seen(value).save(file := BytesIO(), "PNG", compress_level=1)
        except (OSError, ValueError) as error:
            raise invalid("messages", f"A PIL image cannot be read: {first_line(error)}.", "invalid_image") from None
        files[name := secrets.token_hex(16)] = file.getvalue()
        return name
    if isinstance(value, range | Iterator):
        return list(value)
    if not hasattr(value, "tolist"):
        raise invalid(None, f"A request's fields must be JSON values; got a {type(value).__name__}.")
    return value.tolist()
