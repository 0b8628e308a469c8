"""Whole runners over a driver that does nothing, in a process with no interpreter."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

import pytest

ROOT = Path(__file__).parents[3]
CASES = ["qwen3_5_text none", "nemotron_h int8", "deepseek_v32 none", "qwen2_moe none", "qwen2_moe int8"]
CASES += ["llama fp8", "llama int4-128"]  # the last also takes an adapter


@pytest.fixture(scope="module")
def found():
    environment = {k: v for k, v in os.environ.items() if k not in ("TRITON_INTERPRET", "SHARDLINE_EMULATED_GPUS")}
    environment["PYTHONPATH"] = os.pathsep.join([str(ROOT), str(ROOT / "tests")])
    result = subprocess.run([sys.executable, __file__], env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout.splitlines()[-1])


@pytest.mark.parametrize("case", CASES)
def test_staging_compiles_every_kernel_that_the_swap_and_the_requests_launch(found, case):
    assert found[case]["staged"] > 10
    assert found[case]["late"] == []


def test_so_does_fetching_an_adapter(found):
    assert "_grouped_matmul" in found["adapter"]["fetched"]
    assert found["adapter"]["late"] == []


def test_dependent_launch_can_be_turned_off(found):
    assert found["dependent launches"] == {"default": True, "--disable-pdl": False}


def test_a_step_with_a_prompt_takes_no_more_launches_than_one_without(found):
    assert found["graphs"]["mixed_launches"] == found["graphs"]["decode_launches"] < 5
    assert found["eager"]["mixed_launches"] > 300


def observe(folder):
    """The compiler is left out, since test_compiled.py runs it and it is slow."""
    import torch
    from triton.runtime.jit import JITFunction

    from benchmarks.gpu import launches
    from benchmarks.gpu.null_driver import null_gpu
    from benchmarks.gpu.shapes import spec_of, start_random
    from replicas import make_spec
    from shardline_kernels.gpu import describe_gpu
    from shardline_kernels.ops import Batch
    from shardline_workers.rank.rpc import StageShard
    from shardline_workers.rank.shards import Job, Shards
    from tests.gpu.test_adapters import write_adapter
    from tiny import write_model

    compiled, launched, found = set(), set(), {}

    def note(kernel, *args, grid, warmup, **kwargs):
        _, specialization, options = kernel.device_caches[90][-1](*args, **kwargs)
        (compiled if warmup else launched).add((kernel.__name__, str(specialization), str(options)))
        driver.launches += not warmup

    def serve(runner):
        for length in (1, 5, 20, 100, 300, 520):
            runner.forward(Batch.alone([0] * length)._replace(logit_rows=Batch.alone([0]).logit_rows))
        return sorted(launched - compiled)

    with null_gpu() as driver, mock.patch.object(JITFunction, "run", note):
        flags, job = {"gpu": describe_gpu("0"), "dtype": "bfloat16", "step_tokens": 528}, Job(lambda *_: None)
        for case in CASES:
            family, scheme = case.split()
            model, shards = write_model(folder / case, family=family, hidden_size=96), Shards(0, "127.0.0.1")
            compiled.clear(), launched.clear()
            shards.stage(StageShard(1, make_spec(model, quantize=scheme, **flags), ("",), direct=False), job)
            assert not launched
            staged = len(compiled)
            shards.swap(1)
            assert len(compiled) == staged
            found[case] = {"staged": staged, "late": serve(shards.current)}

        before, adapter = set(compiled), write_adapter(folder / "adapter", model, 5, ["q_proj", "down_proj"])
        shards.current.fetch(adapter)
        fetched = [name for name, *_ in compiled - before]
        shards.current.hold((adapter,))
        found["adapter"] = {"fetched": fetched, "late": serve(shards.current)}

        found["dependent launches"] = {}
        for name, eager, off in (("graphs", False, False), ("eager", True, True)):
            launched.clear()
            spec = spec_of(launches.SHAPE, enforce_eager=eager, disable_pdl=off, step_tokens=512, kv_cache_tokens=1024)
            with mock.patch.object(launches, "ROUNDS", 2):
                found[name] = launches.measure(start_random(spec, torch.device("cpu")), driver)
            chained = any("'launch_pdl': True" in options for *_, options in launched)
            found["dependent launches"]["--disable-pdl" if off else "default"] = chained
    return found


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        print(json.dumps(observe(Path(temporary))))
