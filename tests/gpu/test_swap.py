"""A rank's side of a live quantize and its rollback, with no Ray."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import triton

from replicas import Answer, make_spec
from shardline_core.messages import Sampling, Submit
from shardline_workers.engine.engine import Engine
from shardline_workers.rank.rpc import StageShard
from shardline_workers.rank.shards import Job, Shards
from tiny import write_model

ON_GPU = torch.cuda.is_available()
SIZES = {"hidden_size": 1024, "intermediate_size": 2816, "head_dim": 128, "initializer_range": 0.03}
SIZES = SIZES if ON_GPU else {"num_hidden_layers": 1, "num_attention_heads": 1, "num_key_value_heads": 1}
LIMITS = {"max_running": 4, "step_tokens": 512 if ON_GPU else 4, "dtype": "float16", "threads": 8 if ON_GPU else 1}
PROMPT = [(7 * i * i + 3) % 301 for i in range(300 if ON_GPU else 3)]

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's numpy, on infinities


def ask(runner, step_seconds):
    engine, answer = Engine(runner.spec, runner), Answer()
    engine.handle(Submit(0, PROMPT, Sampling(max_tokens=50 if ON_GPU else 2, score_prompt=True, logprobs=0)))
    while not engine.idle:
        began = time.perf_counter()
        for output in engine.step().outputs:
            answer.add(output)
        step_seconds.append(time.perf_counter() - began)
    assert answer.finish == "length"
    return answer


def test_new_weights_are_staged_beside_the_steps_and_the_swap_compiles_nothing(
    tmp_path, gpu, monkeypatch, record_property
):
    write_model(tmp_path, **SIZES)
    plain, narrow = (make_spec(tmp_path, gpu=gpu, quantize=scheme, **LIMITS) for scheme in ("none", "int8"))
    shards, job, steps = Shards(0, "127.0.0.1"), Job(lambda *_: None), []
    shards.stage(StageShard(1, plain, ("",), direct=True), job)
    shards.swap(1)
    before = ask(shards.current, [])

    with ThreadPoolExecutor(1) as pool:
        staging = pool.submit(shards.stage, StageShard(2, narrow, ("",), direct=False), job)
        while not steps or not staging.done():
            assert ask(shards.current, steps) == before
        staging.result()

    compiled, began = [], time.perf_counter()
    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda *, fn, **_: compiled.append(fn.name))
    shards.swap(2)
    record_property("swap_seconds", time.perf_counter() - began)
    record_property("longest_step_while_staging_seconds", max(steps))
    after = ask(shards.current, [])
    assert compiled == []
    errors = torch.tensor(
        [a.chosen - b.chosen for a, b in zip(after.prompt_logprobs, before.prompt_logprobs, strict=True)]
    )
    assert 0 < errors.abs().mean() < 0.05

    shards.swap(1)
    assert ask(shards.current, []) == before
    shards.discard(frozenset([1]))
    shards.current.close()
