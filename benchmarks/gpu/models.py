"""Times whole models on random weights. Steps go through the engine, so scheduling and sampling count."""

import contextlib
import time
from collections.abc import Sequence
from functools import partial
from itertools import pairwise, product
from statistics import median

import numpy as np
import torch

from benchmarks.gpu import results
from benchmarks.gpu.bench_ops import batch_of
from benchmarks.gpu.shapes import (
    LLAMA_3_8B,
    MIXER_MODELS,
    MOE_MODELS,
    TOY,
    TOY_MOE,
    Shape,
    is_known,
    spec_of,
    start_random,
    toy_of,
)
from benchmarks.gpu.stepping import Stepper
from shardline.bench.local.roofline import Roofline
from shardline_core.errors import SetupError
from shardline_kernels.cuda.backend import CudaBackend
from shardline_kernels.cuda.device import open_device
from shardline_kernels.gpu import emulated_gpus
from shardline_kernels.ops import NO_STATE, Batch
from shardline_kernels.peaks import measure_gpu_peaks

REAL = not emulated_gpus()
BATCHES, CONTEXTS = ((1, 16, 64, 256), (128, 2048, 16_384)) if REAL else ((1, 2), (2,))
PROMPTS = (128, 512, 1024, 2048, 4096, 8192, 32_768) if REAL else (3,)
DRAFT_ROWS = (1, 4, 16) if REAL else (2,)  # a token and its drafts
WARM_STEPS, STEPS = (3, 16) if REAL else (1, 1)
# Requests a second, how many come, and the tokens of each one's prompt and answer.
ARRIVALS = [(5.0, 20, 400, 100), (30.0, 120, 400, 100)] if REAL else [(100.0, 2, 3, 2)]
SMALL = {} if REAL else {"max_running": 2, "step_tokens": 8, "kv_cache_tokens": 64}


def time_llama(scheme: str) -> None:
    shape = LLAMA_3_8B | {"max_position_embeddings": 2 * PROMPTS[-1]} if REAL else TOY
    with contextlib.closing(Model("Llama-3-8B" if REAL else "toy", shape, scheme)) as model:
        model.decode(BATCHES[:1], CONTEXTS[:1])  # what the goals name comes first, in case time runs out
        model.prefill(PROMPTS)
        model.decode(BATCHES[:1], CONTEXTS[1:])
        model.decode(BATCHES[1:], CONTEXTS)
        model.check_drafts(CONTEXTS[-2:])
        for arrivals in ARRIVALS:
            model.serve(*arrivals)


def time_experts() -> None:
    """Decode is timed only at batch 1, since the bytes that a larger batch reads depend on a trained router."""
    for (name, shape), scheme in product((MOE_MODELS if REAL else {"toy": TOY_MOE}).items(), ("none", "int4-128")):
        try:
            with contextlib.closing(Model(name, shape, scheme)) as model:
                model.decode(BATCHES[:1], CONTEXTS[:1])
                model.prefill((512, 4096) if REAL else PROMPTS)
        except SetupError as error:  # a small GPU still times those that fit
            results.report("left out", model=name, scheme=scheme, why=str(error))


def time_mixers(*names: str) -> None:
    """Times a few layers of the models with recurrent layers or latent attention."""
    for name in names or MIXER_MODELS:
        if not is_known(shape := MIXER_MODELS[name]):
            results.report("left out", model=name, why="this version of transformers lacks its family")
            continue
        title = f"{shape['num_hidden_layers']} layers of {name}" if REAL else "toy"
        with contextlib.closing(Model(title, shape if REAL else toy_of(shape), "none")) as model:
            model.decode(BATCHES[::2], CONTEXTS[-2:])
            model.prefill((512, 4096) if REAL else PROMPTS)
            model.check_drafts(CONTEXTS[-1:])


class Model:
    def __init__(self, name: str, shape: Shape, scheme: str) -> None:
        self._device, spec = open_device(), spec_of(shape, quantize=scheme, **SMALL)
        self._report = partial(results.report, model=name, scheme=scheme)
        peaks, began = measure_gpu_peaks(self._device, spec.weights.dtype), time.perf_counter()
        self._runner = runner = start_random(spec, self._device.place)
        self._roofline = Roofline(spec.weights, runner.weight_bytes, peaks)
        self._report(
            "start",
            seconds=time.perf_counter() - began,
            budget=runner.budget,
            kv_tokens=runner.spec.kv_cache_tokens,
            estimated_kv_tokens=spec.kv_cache_tokens,
            gb_per_second=peaks.bytes_per_second / 1e9,
            tflops=peaks.ops_per_second[spec.weights.dtype] / 1e12,
        )
        for op, paths in runner.backend.autotuner.results.items() if isinstance(runner.backend, CudaBackend) else ():
            results.append("paths", model=name, scheme=scheme, op=op, seconds=paths)

    def close(self) -> None:
        self._report("end", free_gib=self._device.memory()[0] / 2**30, retries=_allocator_retries())
        self._runner.close()

    def decode(self, batches: Sequence[int], contexts: Sequence[int]) -> None:
        for users, context in product(batches, contexts):
            spec, length = self._runner.spec, context + 2 * STEPS
            if users > spec.max_running or length > spec.max_model_len:
                continue
            if spec.blocks.states and users > spec.cache_split.sequences(spec.kv_cache_tokens, length):
                continue
            stepper = Stepper.decoding(self._runner, users, context, WARM_STEPS + STEPS)
            steps = [stepper.step() for _ in range(WARM_STEPS + STEPS)][WARM_STEPS:]
            seconds, batch = median(step.seconds for step in steps), stepper.batches[-1]
            self._report(
                "decode",
                batch=users,
                context=context,
                tokens_per_second=users / seconds,
                bandwidth_share=self._roofline.memory_seconds([batch]) / seconds,
                step_ms=1e3 * seconds,
                host_ms=1e3 * median(step.host_seconds for step in steps),
                gpu_ms=1e3 * self._gpu_seconds([batch]),
                shares_kv=stepper.shares_kv,
            )

    def prefill(self, lengths: Sequence[int]) -> None:
        for length in (length for length in lengths if length < self._runner.spec.max_model_len):
            runs = []
            for _ in range(3 if REAL and length <= 4096 else 1):
                stepper, steps = Stepper(self._runner, length + 32), []
                stepper.submit(stepper.prompt(length), 1)
                while not stepper.engine.idle:
                    steps.append(stepper.step())
                runs.append((sum(step.seconds for step in steps), sum(step.host_seconds for step in steps)))
            seconds, host_seconds = sorted(runs)[len(runs) // 2]
            self._report(
                "prefill",
                tokens=length,
                steps=len(stepper.batches),
                tokens_per_second=length / seconds,
                matmul_share=self._roofline.arithmetic_seconds(stepper.batches) / seconds,
                total_ms=1e3 * seconds,
                host_ms=1e3 * host_seconds,
                gpu_ms=1e3 * self._gpu_seconds(stepper.batches),
            )

    def check_drafts(self, contexts: Sequence[int]) -> None:
        """Times one sequence's step with drafts, in which every row has logits and keeps its state."""
        spec = self._runner.spec
        for context, rows in product(contexts, DRAFT_ROWS):
            if context <= spec.max_model_len:
                every = np.arange(rows, dtype=np.int32)
                batch = batch_of(1, context, rows)._replace(logit_rows=every)
                if slots := spec.blocks.states:
                    batch = batch._replace(
                        state_sources=every[:1], state_targets=np.where(every < slots, every, NO_STATE)[::-1]
                    )
                self._report("drafts", rows=rows, context=context, gpu_ms=1e3 * self._gpu_seconds([batch]))

    def serve(self, rate: float, requests: int, prompt_tokens: int, answer_tokens: int) -> None:
        """Requests arrive at random times, so most steps mix decodes with a prompt."""
        stepper, steps = Stepper(self._runner), []
        due = np.random.default_rng(0).exponential(1 / rate, requests).cumsum().tolist()
        times: dict[int, list[float]] = {}  # of each request's arrival, and then of its tokens
        began = time.perf_counter()
        while due or not stepper.engine.idle:
            while due and due[0] <= time.perf_counter() - began:
                times[stepper.submit(stepper.prompt(prompt_tokens), answer_tokens)] = [began + due.pop(0)]
            if not stepper.engine.idle:
                steps.append(stepper.step())
                for output in steps[-1].outputs:
                    times[output.id] += [time.perf_counter()] * len(output.tokens)
        firsts = [each[1] - each[0] for each in times.values()]
        gaps = [later - earlier for each in times.values() for earlier, later in pairwise(each[1:])]
        self._report(
            "arrivals",
            rate=rate,
            tokens_per_second=requests * answer_tokens / (time.perf_counter() - began),
            **{
                f"{name}_p{percent}_ms": 1e3 * float(np.percentile(values, percent))
                for name, values in (("first_token", firsts), ("gap", gaps))
                for percent in (50, 99)
            },
            host_share=sum(step.host_seconds for step in steps) / sum(step.seconds for step in steps),
        )

    def _gpu_seconds(self, batches: Sequence[Batch]) -> float:
        """Of the forward passes alone, with all of their launches already queued."""
        return sum(self._device.time(partial(self._runner.forward, batch)) for batch in batches)


def _allocator_retries() -> int:
    """How often torch had to empty its cache to find memory, which stalls a step."""
    return int(torch.cuda.memory_stats().get("num_alloc_retries", 0))
