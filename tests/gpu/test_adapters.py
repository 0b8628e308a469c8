"""LoRA adapters on the GPU, against the reference back end on the CPU. Writing them needs no PEFT."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from replicas import LocalReplica, make_spec
from shardline_cluster.model.adapters import AdapterFitter
from shardline_cluster.model.resolve import resolve_model
from shardline_core.settings import ModelSettings
from tiny import write_model

ON_GPU = torch.cuda.is_available()
SIZES = {"num_hidden_layers": 2 if ON_GPU else 1, "num_attention_heads": 2, "num_key_value_heads": 1}
SIZES |= {"hidden_size": 32, "intermediate_size": 32, "vocab_size": 40}
PROMPT = [(7 * i * i + 3) % 37 for i in range(50 if ON_GPU else 1)]
ASKED = {"max_tokens": 20 if ON_GPU else 3, "logprobs": 2, "seed": 3}

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's numpy, on infinities


def write_adapter(folder, model, rank, modules, added=0):
    torch.manual_seed(rank)
    folder.mkdir()
    tensors = {}
    for name, weight in load_file(model / "model.safetensors").items():
        if name.split(".")[-2] in modules:
            stem = f"base_model.model.{name.removesuffix('.weight')}"
            tensors[f"{stem}.lora_A.weight"] = torch.randn(rank, weight.shape[1]) * 0.1
            tensors[f"{stem}.lora_B.weight"] = torch.randn(weight.shape[0], rank) * 0.1
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": 9, "target_modules": modules}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    if added:
        rows = {f"{side}_embeddings": torch.randn(added, SIZES["hidden_size"]) * 0.1 for side in ("input", "output")}
        save_file(rows, folder / "new_embeddings.safetensors")
    base = AdapterFitter(resolve_model(ModelSettings(model=str(model))), None, lambda *_: None)
    return base.add(str(folder), None, None, ()).adapter


@pytest.mark.parametrize("quantize", ["int4-32", *["none"] * ON_GPU])
def test_adapters_join_a_running_batch_and_each_row_matches_the_reference(tmp_path, gpu, quantize):
    model = write_model(tmp_path / "model", **SIZES)
    first = write_adapter(tmp_path / "first", model, 5, ["q_proj", "v_proj", "down_proj"])
    second = write_adapter(tmp_path / "second", model, 17, ["k_proj"], added=3)

    def run(replica):
        answers = [replica.submit(PROMPT, **ASKED)]
        replica.step()  # which stays in flight while the graphs are captured again
        replica.hold(first, second)
        answers += [replica.submit(PROMPT, adapter=first, **ASKED), replica.submit([41], adapter=second, **ASKED)]
        replica.finish()
        return answers

    flags = {"quantize": quantize, "max_running": 4, "step_tokens": 64}
    with LocalReplica(None, make_spec(model, gpu=gpu, **flags)) as replica:
        answers = run(replica)
    assert answers[0].logprobs != answers[1].logprobs
    for ours, theirs in zip(answers, run(LocalReplica(model, backend="reference", **flags)), strict=True):
        assert (ours.tokens, ours.finish) == (theirs.tokens, "length")
        for a, b in zip(ours.logprobs, theirs.logprobs, strict=True):
            assert dict(a.top) == pytest.approx(dict(b.top), abs=1e-4)
