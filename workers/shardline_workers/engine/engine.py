"""Runs the engine's step on rank 0: schedule, forward pass, sample and report."""

import time
from collections import deque
from collections.abc import Mapping

from msgspec.structs import replace
from torch import Tensor

from shardline_core.messages import Cancel, Lexicon, Load, Output, Prefetch, Report, Submit
from shardline_kernels.ops import Batch
from shardline_workers.engine.batches import build_batch, for_encoder
from shardline_workers.engine.encoder_scheduler import EncoderScheduler
from shardline_workers.engine.grammar_state import GrammarState
from shardline_workers.engine.grammar_workers import GrammarWorkers
from shardline_workers.engine.model_runner import ModelRunner
from shardline_workers.engine.pooler import PooledStep
from shardline_workers.engine.sampler import SampledStep
from shardline_workers.engine.scheduler import Chunk, Scheduler
from shardline_workers.engine.sequence import Sequence
from shardline_workers.engine.spec import ReplicaSpec
from shardline_workers.engine.speculator import Speculator
from shardline_workers.engine.tiers.backing import Backing
from shardline_workers.engine.tiers.cache_tiers import CacheTiers
from shardline_workers.engine.tiers.group import GroupCopier
from shardline_workers.vision.encoder import ImageEncoder
from shardline_workers.vision.layout import ImageLayout

NO_ADAPTER = "its adapter is not loaded"
IMAGE_SECONDS = 0.02  # the least time that a vision tower gets between two steps
MASK_WAIT = 0.25  # the share of a step's time for which the next step waits for grammar masks
IDLE_WAIT_SECONDS = 0.005  # how long an engine with nothing else to run waits, before it checks for commands


class Engine:
    """Batches requests continuously: each step schedules chunks, runs the model on them, and samples.

    On a GPU, `step` launches the next step before it waits for the last one, so the device never waits for the host.
    A sequence that stops has then been run once more, and that result is dropped. If a grammar needs the last
    step's token, only the next step's sampling waits for it: the mask is made while the device runs the model.

    A step with drafts is waited for at once, since the next one cannot be planned before it is known which were right.

    In a pipeline, rank 0 is in the last stage. A step feeds its batch to the first, and once every stage has one, or
    nothing else can run, it finishes the oldest. No sequence runs ahead of its sampled token there.

    Grammars are compiled and advanced on other threads. A token is reported once its grammar has taken it, since that
    may end the sequence. If that takes long, the sequence sits out steps meanwhile.

    A model that embeds or reranks pools its rows in place of sampling, and each sequence ends with its prompt.
    """

    def __init__(self, spec: ReplicaSpec, runner: ModelRunner) -> None:
        self._version, self._short_tokens = spec.version, spec.weights.architecture.short_tokens
        self.context = spec.max_model_len if spec.shrink_context else None  # None if all replicas have the same
        self._sampler = runner.sampler()
        self._spec, self._runner = spec, runner
        self._vision = spec.weights.architecture.vision
        self._encoder = runner.image_encoder() if self._vision else None
        self._prefill_seconds = 0.0  # the last step's time, if it had prefill
        self._model, self._max_model_len = spec.weights.architecture, spec.max_model_len
        self._pooler = runner.pooler() if self._model.pooler else None
        self._scheduler = (EncoderScheduler if self._model.encoder else Scheduler).of(spec, self._encoder)
        self._speculator = Speculator(spec, runner) if spec.speculate else None
        self._in_flight: SampledStep | PooledStep | None = None
        self._stages = spec.weights.pp
        self._fed: deque[tuple[list[Chunk], Batch]] = deque()  # to the earlier stages, oldest first
        self._finished = 0.0  # when the last step's results arrived
        self._slots = {"": 0}  # each LoRA adapter's slot, by its id
        self._unusable: Mapping[str, str] = {}
        self._grammars = GrammarWorkers()
        self._compiling: dict[int, Submit] = {}
        self._held: dict[int, tuple[Sequence, Output]] = {}  # outputs whose token the grammar has yet to take
        self._outputs: list[Output] = []  # for the next report

    @property
    def idle(self) -> bool:
        busy = self._grammars.busy or (self.tiers and self.tiers.busy)
        return self._scheduler.idle and not self.in_flight and not self._outputs and not busy

    @property
    def in_flight(self) -> int:
        """Counts the steps that have been launched and not yet reported."""
        return len(self._fed) + (self._in_flight is not None)

    @property
    def load(self) -> Load:
        """Returns the scheduler's load, with the requests whose grammars are being compiled counted as waiting."""
        load, compiling = self._scheduler.load, len(self._compiling)
        return replace(load, waiting=load.waiting + compiling) if compiling else load

    @property
    def tiers(self) -> CacheTiers | None:
        return self._scheduler.tiers

    @property
    def prefill_rate(self) -> float:
        """Gives the measured tokens a second at the start of a prompt, or 0."""
        return self._scheduler.prefill_budget.rate

    def connect(self, copier: GroupCopier, backing: Backing) -> None:
        """Lets blocks move to and from the tiers and other replicas. It must come before the first request."""
        if not self._model.encoder:  # which has no prefix cache
            scheduler = self._scheduler
            scheduler.tiers = CacheTiers(self._spec, copier, backing, scheduler.pools, scheduler.prefill_budget)

    def close(self, timeout: float = 0.0) -> None:
        """Ends any copies, so that another engine may have the cache. The last writes get up to `timeout` seconds."""
        if self.tiers:
            self.tiers.close(timeout)
        self._scheduler.tiers = None

    def handle(self, command: Submit | Prefetch | Cancel) -> None:
        if isinstance(command, Prefetch):
            if self.tiers:
                self.tiers.prefetch(command)
            return
        if isinstance(command, Cancel):
            self._drop(command.id)
            return
        if isinstance(command.lexicon, Lexicon):
            self._grammars.add_lexicon(command.lexicon)
        if command.sampling.grammar:
            self._compiling[command.id] = command
            self._grammars.start(command)
        else:
            self._add(command)

    def set_adapters(self, held: list[str], unusable: Mapping[str, str]) -> None:
        """Takes the adapters' ids in slot order, and fails the sequences whose adapter is gone or `unusable`."""
        self._slots = {adapter: slot for slot, adapter in enumerate(["", *held]) if adapter not in unusable}
        self._unusable = {adapter: f"{NO_ADAPTER}: {why}" for adapter, why in unusable.items()}
        for sequence in self._scheduler.sequences:
            if sequence.adapter not in self._slots:
                self._refuse(sequence.id, sequence.adapter)

    def reset(self) -> None:
        """Drops every sequence."""
        for sequence_id in [*(each.id for each in self._scheduler.sequences), *self._compiling, *self._held]:
            self._drop(sequence_id)
        self._outputs.clear()

    def report_all(self) -> None:
        """Makes the next report list the whole prefix cache, as a new router needs."""
        for pool in self._scheduler.pools:
            pool.report_all()

    def flush_cache(self) -> None:
        for pool in self._scheduler.pools:
            pool.flush()
        if self.tiers:
            self.tiers.flush()
        if self._speculator:
            self._speculator.forget()
        if self._encoder:
            self._encoder.flush()

    def step(self) -> Report:
        """Runs one whole step, and reports its outputs."""
        return self.execute(self.schedule())

    def schedule(self, wait: bool = True) -> list[Chunk]:
        """Picks the chunks that `execute` must run next. If all await grammars or blocks, it may `wait` briefly."""
        if self._encoder and self._encoder.busy:
            self._embed_images(self._encoder)
        if self._in_flight and self._speculator and self._speculator.wants_tokens(self._scheduler.running):
            self._finish_in_flight()
        self._collect_grammars()
        proposer = None if self._in_flight else self._speculator
        chunks = self._scheduler.schedule(proposer)
        if chunks or not wait or self.in_flight or self._outputs:
            return chunks
        if self._grammars.busy:
            self._grammars.wait_for_any(IDLE_WAIT_SECONDS)
            self._collect_grammars()
            chunks = self._scheduler.schedule(proposer)
        elif self.tiers and not self.idle and not (self._encoder and self._encoder.busy):
            self.tiers.commit()
            self.tiers.news.wait(IDLE_WAIT_SECONDS)
        return chunks

    def execute(self, chunks: list[Chunk]) -> Report:
        """Runs the model on the chunks and samples. On a GPU, the outputs that it reports are the previous step's."""
        if self._stages > 1:
            if chunks:
                self._feed(chunks)
            if self._fed and (not chunks or len(self._fed) == self._stages):
                self._finish_fed()
            return self.report()
        step = self._launch(chunks) if chunks else None
        self._finish_in_flight()
        self._in_flight = step
        if not self._sampler.overlaps or any(chunk.sequence.drafts for chunk in chunks):
            self._finish_in_flight()
        return self.report()

    def empty_pipeline(self) -> None:
        """Finishes the batches that are in earlier stages, so that all ranks are between the same two steps."""
        while self._fed:
            self._finish_fed()

    def report(self) -> Report:
        """Takes the outputs and the changes to the prefix cache since the last report."""
        report, self._outputs = Report(self.load, self._outputs), []
        if self.tiers:
            self.tiers.commit()
        for pool in self._scheduler.pools:
            stored, evicted = pool.take_changes()
            report.stored += stored
            report.evicted += evicted
        return report

    def _add(self, request: Submit, grammar_state: GrammarState | None = None) -> None:
        if request.adapter not in self._slots:
            self._refuse(request.id, request.adapter)
            return
        if (request.pool is None) != (self._pooler is None):
            self._fail(request.id, f"its model's task is {self._model.task}")
            return
        if request.pool and not 0 < len(request.prompt) <= self._max_model_len:
            self._fail(request.id, f"its model takes from 1 to {self._max_model_len} tokens")
            return
        # The router may have admitted it before it heard that this replica's context is the shortest.
        if self.context and (room := self.context - len(request.prompt)) < request.sampling.max_tokens:
            if room <= len(request.generated):
                self._fail(request.id, f"its replica has room for a context of only {self.context} tokens")
                return
            request = replace(request, sampling=replace(request.sampling, max_tokens=room))
        sequence = Sequence(request, self._version, self._short_tokens, grammar_state)
        if self._pooler and request.pool:
            sequence.next_logit = sequence.first_pooled = self._pooler.first_row(request.pool, len(request.prompt))
        try:
            sequence.layout = ImageLayout(request, self._vision) if request.images else None
        except ValueError as error:
            self._fail(request.id, str(error))
            return
        self._scheduler.add(sequence)

    def _embed_images(self, encoder: ImageEncoder) -> None:
        """Lets the vision tower work for what the last step left of the time of one prefill chunk."""
        self._finish_in_flight()
        chunk = self._scheduler.chunk_seconds / self._stages  # a stream waits for a step of each batch in flight
        failed = encoder.run(max(chunk - self._prefill_seconds, chunk / 4, IMAGE_SECONDS))
        self._prefill_seconds = 0.0
        for sequence in self._scheduler.sequences if failed else ():
            if sequence.layout and sequence.layout in failed:
                self._fail(sequence.id, failed[sequence.layout])

    def _drop(self, sequence_id: int) -> None:
        if (sequence := self._scheduler.remove(sequence_id)) and self._speculator:
            self._speculator.end(sequence)
        self._grammars.cancel(sequence_id)
        self._compiling.pop(sequence_id, None)
        self._held.pop(sequence_id, None)

    def _collect_grammars(self) -> None:
        """Queues the requests whose grammars are compiled, and reports the tokens that grammars have taken."""
        for sequence_id, state in self._grammars.take_done():
            if not isinstance(state, GrammarState):
                self._fail(sequence_id, f"its grammar could not go on: {state}", stuck=True)
            elif request := self._compiling.pop(sequence_id, None):
                self._add(request, state)
            else:
                sequence, output = self._held.pop(sequence_id)
                sequence.awaits_mask, sequence.guess = False, state.guess
                if state.complete:
                    output.finish = "stop"
                    self._drop(sequence_id)
                self._outputs.append(output)
        self._scheduler.expecting = not all(each.background for each in self._compiling.values())

    def _refuse(self, sequence_id: int, adapter: str) -> None:
        self._fail(sequence_id, self._unusable.get(adapter, NO_ADAPTER))

    def _fail(self, sequence_id: int, error: str, stuck: bool = False) -> None:
        self._drop(sequence_id)
        self._outputs.append(Output(sequence_id, finish="error", error=error, stuck=stuck))

    def _launch(self, chunks: list[Chunk]) -> SampledStep | PooledStep:
        """Starts the forward pass and the sampling. On a GPU it waits for neither."""
        began = time.perf_counter()
        return self._sample(chunks, self._runner.forward(self._build(chunks)), began)

    def _feed(self, chunks: list[Chunk]) -> None:
        self._runner.feed(batch := self._build(chunks))
        self._fed.append((chunks, batch))
        for chunk in chunks:
            chunk.sequence.in_stages += 1

    def _finish_fed(self) -> None:
        """Runs the last stage on the oldest batch. The step's time is that of all stages, without their waits."""
        earlier, (chunks, batch) = self._runner.await_stages(), self._fed.popleft()
        for chunk in chunks:
            chunk.sequence.in_stages -= 1
        began = time.perf_counter()
        self._finish(self._sample(chunks, self._runner.forward(batch), began), earlier)

    def _build(self, chunks: list[Chunk]) -> Batch:
        self._grammars.see_step(chunk.sequence.grammar_state for chunk in chunks)
        batch = build_batch(chunks, self._slots)
        if self._pooler:
            batch = for_encoder(batch, chunks, self._model.encoder) if self._model.encoder else batch
            return self._pooler.select(batch, chunks)
        if self._encoder and any(layouts := [chunk.sequence.layout for chunk in chunks]):
            return self._encoder.fill(batch, layouts)
        return batch

    def _sample(self, chunks: list[Chunk], logits: Tensor, began: float) -> SampledStep | PooledStep:
        if self._pooler:
            return PooledStep(self._pooler, self._sampler, chunks, logits, began)
        if self._in_flight and any(chunk.sequence.needs_last_token for chunk in chunks):
            self._finish_in_flight()
        return SampledStep(self._sampler, chunks, logits, began)

    def _finish_in_flight(self) -> None:
        if step := self._in_flight:
            self._in_flight = None
            self._finish(step)

    def _finish(self, step: SampledStep | PooledStep, earlier_seconds: float = 0.0) -> None:
        """Waits for a step's tokens, gives them to their sequences, and tells the scheduler the step's time."""
        speculator = self._speculator
        for (sequence, start, *_), output in zip(step.chunks, step.outputs(), strict=True):
            if not self._scheduler.holds(sequence):  # it was cancelled, or stopped, after this step was scheduled
                continue
            if not sequence.started:
                sequence.cached = start
            if output.finish if sequence.pool else not sequence.started:
                output.cached_tokens = sequence.cached
            sequence.started = True
            self._scheduler.accept(sequence, output.tokens)
            if output.finish:
                self._drop(sequence.id)
            elif speculator and output.tokens:
                speculator.advance(sequence, output.tokens)
            if sequence.grammar_state and output.tokens and output.finish != "stop":
                sequence.awaits_mask, self._held[sequence.id] = True, (sequence, output)
                guess = speculator.worth_masking(sequence) if speculator and not output.finish else None
                self._grammars.advance(sequence.id, sequence.grammar_state, output.tokens, guess)
            elif output != Output(output.id):
                self._outputs.append(output)

        began = max(step.began, self._finished)
        if self._held:
            share = 1 if self._sampler.overlaps else MASK_WAIT  # a GPU is running the next step meanwhile
            self._grammars.wait_for_masks(share * (time.perf_counter() - began))
            self._collect_grammars()
        self._finished = time.perf_counter()
        self._scheduler.observe(step.chunks, seconds := self._finished - began + earlier_seconds)
        self._prefill_seconds = seconds * any(chunk.first_logit > chunk.start for chunk in step.chunks)
        if speculator:
            speculator.observe(step.chunks, seconds)
