"""The hybrids, latent attention and the text of Qwen's vision models, as llama.cpp's own tools write them."""

import json
import re
import shutil
import subprocess

import gguf
import pytest
import torch
from safetensors.torch import load_file, save_file

from ggufs import convert_with_llama_cpp
from mtp_heads import Head
from programs import from_conda_forge
from quantizing import PROMPT
from replicas import LocalReplica
from saving import Shards
from shardline_core.errors import SetupError
from shardline_kernels.ops import Batch
from shardline_kernels.quantized import Quantized, Stack
from shardline_workers.checkpoints.saves.local_weights import own_linears
from tiny import YARN, Oracle, tiny_config, write_model

# A file has no mscale of its own, no limit on Mamba2's step, and none of the other settings that are turned off here.
EQUAL_GAINS = {"rope_parameters": YARN | {"mscale": 0.707, "mscale_all_dim": 0.707}}
GRANITE = {"hidden_size": 96, "head_dim": 16, "time_step_limit": [0.0, 1e30]}
GRANITE |= {"intermediate_size": 64, "shared_intermediate_size": 96}
NO_EXPERTS = {"num_local_experts": 0, "num_experts_per_tok": 0}
NEMOTRON = {"mamba_head_dim": 32}
PLAIN_QWEN = {"use_sliding_window": False, "mlp_only_layers": [], "head_dim": 12}
WIDE = {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 4, "initializer_range": 0.05}
WIDE_DELTA = WIDE | {"num_key_value_heads": 2, "head_dim": 64, "linear_key_head_dim": 128, "linear_value_head_dim": 128}
NARROW_DELTA = {"hidden_size": 96, "intermediate_size": 64, "head_dim": 16, "linear_value_head_dim": 16}
WIDE_LATENT = WIDE | {"num_key_value_heads": 4, "kv_lora_rank": 256, "q_lora_rank": 256, "moe_intermediate_size": 64}
WIDE_LATENT |= {
    "qk_nope_head_dim": 64,
    "qk_rope_head_dim": 32,
    "head_dim": 32,
    "v_head_dim": 128,
    "attention_bias": False,
} | EQUAL_GAINS
CASES = {  # each one's family, and its changes to the config
    "qwen3next": ("qwen3_next", {"mlp_only_layers": []}),
    "qwen35-fused-qkv": ("qwen3_5_text", {}),
    "qwen35-narrow": ("qwen3_5_text", NARROW_DELTA),
    "qwen35-wide": ("qwen3_5_text", WIDE_DELTA),
    "qwen35moe": ("qwen3_5_moe_text", {}),
    "granitehybrid": ("granitemoehybrid", GRANITE),
    "granite": (
        "granitemoehybrid",
        GRANITE | NO_EXPERTS | {"layer_types": ["attention"] * 3, "position_embedding_type": "rope"},
    ),
    "nemotron_h_moe": ("nemotron_h", NEMOTRON),
    "nemotron_h": ("nemotron_h", NEMOTRON | {"layers_block_type": ["mamba", "mlp", "attention", "mamba", "mlp"]}),
    "nemotron_h_moe-dense": (
        "nemotron_h",
        NEMOTRON | {"layers_block_type": ["mamba", "mlp", "attention", "mlp", "mlp"]},
    ),
    "lfm2": ("lfm2", {"conv_bias": False}),
    "lfm2moe": ("lfm2_moe", {"routed_scaling_factor": 1.0}),
    "deepseek2-v2": ("deepseek_v2", EQUAL_GAINS),
    "deepseek2-v3": ("deepseek_v3", EQUAL_GAINS),
    "deepseek2-wide": ("deepseek_v3", WIDE_LATENT),
    "deepseek2-glm": ("glm4_moe_lite", {"rope_interleave": True}),
    "deepseek32": ("deepseek_v32", EQUAL_GAINS),
    "glm-dsa": ("glm_moe_dsa", EQUAL_GAINS),
    "llama-fused-qkv": ("llama", {}),
    # With no image, M-RoPE is plain RoPE, so these are the plain families under a vision model's name.
    "qwen2vl": ("qwen2", PLAIN_QWEN),
    "qwen3vl": ("qwen3", PLAIN_QWEN),
    "qwen3vlmoe": ("qwen3_moe", PLAIN_QWEN | {"norm_topk_prob": True}),
}
# These have a head for multi-token prediction, on which it insists for Qwen.
WITH_HEADS = [case for case in CASES if case.startswith(("qwen35", "qwen3next"))]
WITH_HEADS += ["nemotron_h_moe", "deepseek2-glm", "deepseek32", "glm-dsa"]
VISION = {"qwen2vl": "Qwen2_5_VL", "qwen3vl": "Qwen3VL", "qwen3vlmoe": "Qwen3VLMoe"}


def respell(folder, case):
    """Writes a folder as the model's makers do, where the converter does not know transformers' newer spelling."""
    config, tensors = json.loads((folder / "config.json").read_text()), load_file(folder / "model.safetensors")
    if case.startswith("granite"):
        config["layer_types"] = ["attention" if "full" in each else "mamba" for each in config["layer_types"]]
    if case == "nemotron_h":  # with no model_type, transformers does not add its defaults for experts
        config = {key: value for key, value in config.items() if not re.search("expert|moe|model_type|layers_b", key)}
        config |= {"hybrid_override_pattern": "M-*M-", "num_hidden_layers": 5}
    if case in WITH_HEADS:
        family, changes = CASES[case]
        tensors |= Head(family, **changes).tensors(tiny_config(family).num_hidden_layers)
        config["num_nextn_predict_layers"] = 1
    if case in VISION:
        config["architectures"] = [f"{VISION[case]}ForConditionalGeneration"]
        config["rope_parameters"]["mrope_section"] = [2, 1, 3]
    (folder / "config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "model.safetensors")


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    """Holds each case's folder, and CASE.gguf in `theirs`."""
    folder = tmp_path_factory.mktemp("converted")
    for case, (family, changes) in CASES.items():
        respell(shutil.copytree(write_model(folder / case, family=family, **changes), folder / "theirs" / case), case)
    convert_with_llama_cpp({folder / "theirs" / case: ["--fuse-qkv"] * ("fused" in case) for case in CASES})
    return folder


@pytest.mark.parametrize("case", CASES)
def test_what_llama_cpp_converts_answers_as_the_original(converted, case):
    file = converted / "theirs" / f"{case}.gguf"
    assert case.startswith(gguf.GGUFReader(file).fields["general.architecture"].contents())
    expected = Oracle(converted / case).logprobs(PROMPT)
    assert LocalReplica(file, tp=3).score(PROMPT) == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("case", [case for case in WITH_HEADS if not case.endswith(("wide", "narrow"))])
def test_the_head_that_llama_cpp_converts_gives_the_originals_logits(converted, case):
    def logits(source):
        (replica := LocalReplica(source, speculate="mtp")).forward(batch := Batch.alone(PROMPT[:16]))
        return replica.forward(batch._replace(draft=True)).clone()

    ours, original = (logits(converted / "theirs" / name) for name in (f"{case}.gguf", case))
    torch.testing.assert_close(ours, original, atol=1e-3, rtol=0)


def held(shards):
    """Returns each rank's matrices as floats, with the bytes that they take."""
    linears = [(linear, backend) for layers, backend in shards.ranks for linear in own_linears(layers)]
    weights = [(linear.name, backend.unpack(linear.matrix)[0]) for linear, backend in linears]
    floats = [(name, each.dequantize() if isinstance(each, Quantized | Stack) else each) for name, each in weights]
    return floats, sum(linear.matrix.nbytes for linear, _ in linears)


@pytest.mark.parametrize(
    ("case", "kind"),
    [
        *(("qwen35-wide", kind) for kind in ("Q4_K", "Q6_K", "Q2_K", "IQ4_XS")),
        *(("deepseek2-wide", "Q4_K"), ("granitehybrid", "Q8_0"), ("qwen35-narrow", "Q8_0")),
    ],
)
def test_what_llama_quantize_writes_is_held_as_it_dequantizes(converted, tmp_path, case, kind):
    """Reordering a delta net's heads cuts the blocks of its out_proj in two, and then their scales are rounded."""
    quantize, file = from_conda_forge("llama-quantize", "llama.cpp=*=cpu*"), tmp_path / "quantized.gguf"
    subprocess.run([quantize, converted / "theirs" / f"{case}.gguf", file, kind, "1"], check=True)
    subprocess.run([quantize, "--allow-requantize", file, plain := tmp_path / "plain.gguf", "F32", "1"], check=True)
    shards = Shards(file, tp=3, dtype="float32")
    (ours, size), (theirs, _) = held(shards), held(Shards(plain, tp=3))
    for (name, weight), (_, expected) in zip(ours, theirs, strict=True):
        slack = 1e-3 * expected.abs().max() if "linear_attn.out_proj" in name and "wide" in case else 0
        assert torch.allclose(weight, expected, rtol=0, atol=slack), name
    assert size < 0.4 * plain.stat().st_size or "wide" not in case
    assert Shards(shards.save(tmp_path / "save"), tp=2).checksum == shards.checksum
    rounded = torch.tensor(LocalReplica(file, tp=2).score(PROMPT))  # the kernels round their activations too
    assert (rounded - torch.tensor(LocalReplica(plain).score(PROMPT))).abs().mean() < 0.1


@pytest.mark.parametrize(
    ("case", "key", "value", "message"),
    [
        ("qwen35-fused-qkv", "ssm.time_step_rank", 0, "linear_value_head_dim|linear_num_value_heads"),
        ("qwen35-fused-qkv", "ssm.group_count", 3, "the config calls for 192 rows"),
        ("qwen35-fused-qkv", "nextn_predict_layers", 9, "nextn_predict_layers = 9"),
        ("nemotron_h_moe", "expert_shared_count", 2, "expert_shared_count = 2"),
        ("deepseek2-v3", "attention.value_length_mla", 21, "kv_b_proj.weight has the shape"),
        ("deepseek2-v3", "expert_used_count", 99, "num_experts_per_tok is 99"),
    ],
)
def test_a_key_that_does_not_fit_is_refused(converted, tmp_path, case, key, value, message):
    file = shutil.copy(converted / "theirs" / f"{case}.gguf", tmp_path)
    fields = gguf.GGUFReader(file, "r+").fields
    field = fields[f"{fields['general.architecture'].contents()}.{key}"]
    field.parts[field.data[0]][0] = value
    with pytest.raises(SetupError, match=message):
        Shards(file)
