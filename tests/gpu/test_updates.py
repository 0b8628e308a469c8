"""A trainer's tensors, from the GPU, replace a running replica's weights under the graphs that it has."""

import time

import pytest
import torch

from replicas import LocalReplica, make_spec
from shardline_core.errors import SetupError
from tiny import write_model
from updates import Trainer, update

ON_GPU = torch.cuda.is_available()
WIDE = {"hidden_size": 1024, "intermediate_size": 2816, "head_dim": 128, "initializer_range": 0.03}
SMALL = {"num_hidden_layers": 1, "num_attention_heads": 1, "num_key_value_heads": 1}
LIMITS = {"max_running": 4, "step_tokens": 64 if ON_GPU else 4, "dtype": "float16", "deterministic": True}
PROMPT = [(7 * i * i + 3) % 301 for i in range(40 if ON_GPU else 3)]
CASES = [("llama", "none", WIDE), ("llama", "fp8", WIDE), ("qwen3_moe", "int8", {}), ("qwen3_5_text", "none", {})]
CASES = CASES if ON_GPU else [("llama", "none", SMALL)]  # the interpreter is slow

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's numpy, on infinities


def answer(replica):
    return replica.answer(PROMPT, max_tokens=8 if ON_GPU else 2, temperature=0, logprobs=0, score_prompt=True)


@pytest.mark.parametrize(("family", "scheme", "sizes"), CASES, ids=[f"{each[0]}-{each[1]}" for each in CASES])
def test_an_update_needs_no_new_recording_and_gives_a_fresh_replicas_bits(
    tmp_path, gpu, family, scheme, sizes, record_property
):
    trainer = Trainer(model := write_model(tmp_path / "first", family=family, **sizes))
    tensors = {name: each.to("cuda" if ON_GPU else "cpu") for name, each in trainer.step()}
    flags = LIMITS | {"gpu": gpu, "quantize": scheme}
    with LocalReplica(None, spec := make_spec(model, **flags)) as replica:
        before, recording, began = answer(replica), replica.runners[0].forward, time.perf_counter()
        update(replica, spec, tensors)
        record_property("update_seconds", time.perf_counter() - began)
        after = answer(replica)
        overflowing = {"model.norm.weight": torch.full_like(tensors["model.norm.weight"], 6e4)}
        with pytest.raises(SetupError, match="logits in a test step were not finite"):
            update(replica, spec, tensors | overflowing)
        assert replica.runners[0].forward is recording
        assert before != after == answer(replica)
    with LocalReplica(trainer.save(tmp_path / "last"), **flags) as fresh:
        assert answer(fresh) == after
