"""A head for multi-token prediction in a quantized checkpoint, on the hub, and through `convert`."""

import json

import pytest
import torch
from click.testing import CliRunner
from safetensors.torch import load_file

from mtp_heads import Head
from quantizing import with_tensors
from replicas import LocalReplica, make_spec
from saving import Shards, resolve, write_byte_tokenizer
from shardline.commands.convert import convert
from shardline_core.errors import SetupError
from shardline_kernels.ops import Batch
from tests.workers.test_latent import EVEN, block_fp8, quantized
from tiny import write_model


def head_logits(model, **flags):
    (replica := LocalReplica(model, speculate="mtp", **flags)).forward(batch := Batch.alone(range(3, 19)))
    return replica.forward(batch._replace(logit_rows=batch.logit_rows[-1:], draft=True)).clone()


@pytest.mark.parametrize("family", ["deepseek_v32", "qwen3_next"])
def test_a_head_in_block_fp8_gives_the_logits_of_the_weights_that_it_stands_for(tmp_path, family):
    sizes = EVEN if family == "deepseek_v32" else {"mlp_only_layers": []}
    source = Head(family, **sizes).add_to(write_model(tmp_path / "source", family=family, **sizes))
    tensors, weights = quantized(source, r"\.experts\.|\.(q|q_b|o)_proj$", block_fp8)
    settings = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]}
    model = with_tensors(source, tmp_path / "model", tensors, quantization_config=settings)
    expected = head_logits(with_tensors(source, tmp_path / "plain", weights), backend="reference")
    torch.testing.assert_close(head_logits(model, backend="reference", tp=2), expected, atol=1e-3, rtol=0)


def test_a_hub_models_index_tells_whether_it_has_a_head(hub):
    Head("qwen3_5_text").add_to(write_model(hub.folder, family="qwen3_5_text"))
    part = (hub.folder / "model.safetensors").rename(hub.folder / "part.safetensors")
    names = dict.fromkeys(load_file(part), part.name)
    (hub.folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": names}))
    assert resolve("team/model", speculate="mtp").weights.architecture.mtp_layers
    write_model(hub.folder / "bare", "100KB", "qwen3_5_text")
    with pytest.raises(SetupError, match="bare has none"):
        resolve("team/model/bare", speculate="mtp")
    assert not [name for name in hub.fetched if name.endswith(".safetensors")]


def test_a_head_changes_no_weight_that_auto_or_calibration_chooses(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr("shardline_cluster.model.auto_scheme.int4_speedup", lambda _: 1.5)  # it would be timed
    sizes = {"num_hidden_layers": 1, "layer_types": ["full_attention"], "vocab_size": 256, "intermediate_size": 40}
    model = write_byte_tokenizer(write_model(tmp_path / "model", family="qwen3_5_text", **sizes))
    Head("qwen3_5_text", **sizes).add_to(model)
    assert len({make_spec(model, quantize="auto", speculate=each).version for each in ("off", "mtp")}) == 1
    (text := tmp_path / "text.txt").write_text(" ".join(map(str, range(100))))
    for name, kept in (("plain", []), ("whole", ["--keep-mtp"])):
        flags = ["--quantize", "int4-32", "--calibrate", str(text), *kept]
        assert CliRunner().invoke(convert, [str(model), str(tmp_path / name), *flags]).exit_code == 0
    assert Shards(tmp_path / "whole").checksum == Shards(tmp_path / "plain").checksum
    assert head_logits(tmp_path / "whole").isfinite().all()
