"""Puts ik_llama.cpp or OpenVINO GenAI, whose wheels have no server, behind the route that the benchmarks call.

The peers' own Python runs this file, so it imports nothing of Shardline's. Prompts are token ids, decoding is greedy,
and nothing is detokenized, which spares these peers some work that the other servers do.
"""

import argparse
import asyncio
import ctypes
import itertools
import json
import os
import queue
import threading
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from aiohttp import web

Row = tuple[int, int, int]  # a token, its position and its sequence
LAST_PROMPT = 0  # ik_llama.cpp keeps the latest prompt as this sequence, and later ones share its cells


@dataclass(eq=False)
class Job:
    prompt: list[int]
    left: int  # the tokens that it still wants
    notify: Callable[[], object]

    def give_token(self) -> None:
        self.left -= 1
        self.notify()


class Engine(Protocol):
    running: dict[Job, Any]

    def add(self, job: Job) -> None: ...

    def step(self) -> None: ...


class IkLlama:
    """Prefills each prompt as it comes, and decodes all sequences in one batch."""

    def __init__(self, flags: argparse.Namespace) -> None:
        from ik_llama_cpp import _ctypes_api as api

        self._api, self._library = api, api._lib
        api.llama_backend_init()
        weights = api.llama_model_default_params()
        weights.repack_tensors, weights.use_mmap = flags.repack, not flags.repack
        model = api.llama_model_load_from_file(flags.gguf.encode(), weights)
        context = api.llama_context_default_params()
        context.n_ctx = context.n_batch = flags.context
        context.n_threads = context.n_threads_batch = flags.threads
        context.n_seq_max, context.flash_attn = flags.users + 1, flags.flash_attention
        self._context = ctypes.c_void_p(api.llama_init_from_model(model, context))
        self._vocab_size = api.llama_vocab_n_tokens(api.llama_model_get_vocab(model))
        self._batch = api.llama_batch_init(flags.context, 0, 1)
        self._free = list(range(1, flags.users + 1))
        self._last_prompt: list[int] = []
        self.running: dict[Job, Row] = {}

    def add(self, job: Job) -> None:
        pairs = zip(self._last_prompt, job.prompt[:-1], strict=False)
        shared = sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))
        self._library.llama_kv_cache_seq_rm(self._context, LAST_PROMPT, shared, -1)
        rows = [(token, position, LAST_PROMPT) for position, token in enumerate(job.prompt)]
        (token,) = self._decode(rows[shared:], 1)
        self._last_prompt, sequence = job.prompt, self._free.pop()
        self._library.llama_kv_cache_seq_cp(self._context, LAST_PROMPT, sequence, -1, -1)
        self._advance(job, (token, len(job.prompt), sequence))

    def step(self) -> None:
        running, self.running = self.running, {}
        tokens = self._decode(list(running.values()), len(running))
        for (job, (_, position, sequence)), token in zip(running.items(), tokens, strict=True):
            self._advance(job, (token, position + 1, sequence))

    def _advance(self, job: Job, row: Row) -> None:
        job.give_token()
        if job.left:
            self.running[job] = row
        else:
            self._library.llama_kv_cache_seq_rm(self._context, row[2], -1, -1)
            self._free.append(row[2])

    def _decode(self, rows: list[Row], wanted: int) -> list[int]:
        """Returns the likeliest token after each of the last `wanted` rows."""
        batch, scored = self._batch, range(len(rows) - wanted, len(rows))
        batch.n_tokens = len(rows)
        for index, row in enumerate(rows):
            batch.token[index], batch.pos[index], batch.seq_id[index][0] = row
            batch.n_seq_id[index], batch.logits[index] = 1, index in scored
        if status := self._api.llama_decode(self._context, batch):
            raise RuntimeError(f"llama_decode returned {status}")
        logits = (self._api.llama_get_logits_ith(self._context, index) for index in scored)
        return [int(np.ctypeslib.as_array(each, (self._vocab_size,)).argmax()) for each in logits]


class OpenVino:
    """Steps a ContinuousBatchingPipeline."""

    def __init__(self, flags: argparse.Namespace) -> None:
        import openvino
        import openvino_genai

        self._tensor, self._config, self._ids = openvino.Tensor, openvino_genai.GenerationConfig, itertools.count()
        scheduler = openvino_genai.SchedulerConfig()
        scheduler.enable_prefix_caching, scheduler.cache_size = True, 2  # GB
        scheduler.max_num_batched_tokens = flags.batch_tokens
        properties = {"INFERENCE_NUM_THREADS": flags.threads}
        self._pipeline = openvino_genai.ContinuousBatchingPipeline(flags.gguf, scheduler, "CPU", properties)
        self.running: dict[Job, Any] = {}

    def add(self, job: Job) -> None:
        prompt = self._tensor(np.array([job.prompt], np.int64))
        config = self._config(max_new_tokens=job.left, ignore_eos=True)
        self.running[job] = self._pipeline.add_request(next(self._ids), prompt, config)

    def step(self) -> None:
        self._pipeline.step()
        for job, handle in self.running.items():
            while handle.can_read():
                for output in handle.read().values():
                    for _ in output.generated_ids:
                        job.give_token()
        self.running = {job: handle for job, handle in self.running.items() if job.left}


def run_engine(engine: Engine, jobs: queue.SimpleQueue[Job]) -> None:
    try:
        while True:
            if engine.running and jobs.empty():
                engine.step()
            else:
                engine.add(jobs.get())
    except Exception:
        traceback.print_exc()
        os._exit(1)  # so that the open streams fail


def serve(engine: Engine, host: str, port: int) -> None:
    jobs: queue.SimpleQueue[Job] = queue.SimpleQueue()

    async def health(_: web.Request) -> web.Response:
        return web.Response()

    async def models(_: web.Request) -> web.Response:
        return web.json_response({"data": [{"id": "peer"}]})

    async def complete(request: web.Request) -> web.StreamResponse:
        body, loop, tokens = await request.json(), asyncio.get_running_loop(), asyncio.Semaphore(0)
        jobs.put(Job(body["prompt"], body["max_tokens"], lambda: loop.call_soon_threadsafe(tokens.release)))
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        for _ in range(body["max_tokens"]):
            await tokens.acquire()
            await response.write(b'data: {"choices": [{"text": " "}]}\n\n')
        usage = {"prompt_tokens": len(body["prompt"]), "completion_tokens": body["max_tokens"]}
        await response.write(f"data: {json.dumps({'usage': usage})}\n\n".encode())
        return response

    threading.Thread(target=run_engine, args=(engine, jobs), daemon=True).start()
    app = web.Application()
    app.add_routes([web.get("/health", health), web.get("/v1/models", models), web.post("/v1/completions", complete)])
    web.run_app(app, host=host, port=port)


if __name__ == "__main__":
    engines: dict[str, Callable[[argparse.Namespace], Engine]] = {"ik_llama.cpp": IkLlama, "OpenVINO": OpenVino}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engine", choices=engines)
    parser.add_argument("gguf")
    parser.add_argument("--host", default="127.0.0.1")
    for name in ("--repack", "--flash-attention"):
        parser.add_argument(name, action="store_true")
    for name in ("--port", "--threads", "--context", "--users", "--batch-tokens"):
        parser.add_argument(name, type=int)
    parsed = parser.parse_args()
    serve(engines[parsed.engine](parsed), parsed.host, parsed.port)
