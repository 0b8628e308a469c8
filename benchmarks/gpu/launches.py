"""Times the host's work in a step, over a driver that does nothing. It needs no GPU."""

import contextlib
import time
from statistics import median

import torch

from benchmarks.gpu import results
from benchmarks.gpu.null_driver import NullDriver, null_gpu
from benchmarks.gpu.shapes import TOY, spec_of, start_random
from benchmarks.gpu.stepping import Stepper
from shardline_workers.engine.model_runner import Runner

# The host's work depends on the number of layers, and not on their width.
SHAPE = TOY | {"num_hidden_layers": 32, "vocab_size": 1024}
DECODES, CONTEXT, PROMPT, ROUNDS = 64, 512, 400, 40


def time_launches() -> None:
    with null_gpu() as driver:
        for eager in (False, True):
            spec = spec_of(SHAPE, enforce_eager=eager, step_tokens=512, kv_cache_tokens=1024)
            with contextlib.closing(start_random(spec, torch.device("cpu"))) as runner:
                results.report("launches", graphs=not eager, **measure(runner, driver))


def measure(runner: Runner, driver: NullDriver) -> dict[str, float]:
    """Steps of decodes alone take turns with steps that also admit and read a new prompt."""
    stepper = Stepper.decoding(runner, DECODES, CONTEXT, 3 * ROUNDS, spare_tokens=ROUNDS * (PROMPT + 32))
    seconds: dict[str, list[float]] = {"decode": [], "mixed": []}
    figures: dict[str, float] = {}
    for _ in range(ROUNDS):
        for kind, prompts in (("decode", []), ("mixed", [stepper.prompt(PROMPT)])):
            driver.launches, began = 0, time.perf_counter()
            for prompt in prompts:
                stepper.submit(prompt, 1)
            stepper.step()
            seconds[kind].append(time.perf_counter() - began)
            figures[f"{kind}_launches"] = driver.launches
            assert len(stepper.batches[-1].tokens) == DECODES + PROMPT * len(prompts)
        stepper.step()  # in which the prompt's sequence ends
    figures |= {f"{kind}_ms": 1e3 * median(each) for kind, each in seconds.items()}
    return figures | {"mixed_over_decode": figures["mixed_ms"] / figures["decode_ms"]}
