"""Real models' shapes, and runners that hold random weights of those shapes."""

import tempfile
from typing import Any
from unittest import mock

import torch
from transformers import CONFIG_MAPPING, AutoConfig, PreTrainedConfig

from shardline_cluster.model.resolve import resolve_model
from shardline_cluster.model.specs import local_node, replica_spec
from shardline_cluster.sizing.nodes import share_nodes
from shardline_core.settings import ModelSettings
from shardline_kernels.gpu import KERNEL_CAPABILITY
from shardline_kernels.ops import Backend, Weight
from shardline_kernels.quantized import FP8, Quantized
from shardline_workers.checkpoints.schemes import Precision
from shardline_workers.checkpoints.weights import Weights
from shardline_workers.engine.model_runner import Runner
from shardline_workers.engine.spec import ReplicaSpec
from shardline_workers.models.layers import Layers, Linear

Shape = dict[str, Any]

DEVIATION = 0.02  # of a weight
LLAMA_3_8B: Shape = {
    "architectures": ["LlamaForCausalLM"],
    "dtype": "bfloat16",
    "vocab_size": 128_256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
}
MOE_MODELS: dict[str, Shape] = {
    "Granite-3.1-1B-A400M": {
        "model_type": "granitemoe",
        "architectures": ["GraniteMoeForCausalLM"],
        "vocab_size": 49_155,
        "hidden_size": 1024,
        "intermediate_size": 512,
        "num_hidden_layers": 24,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "num_local_experts": 32,
        "num_experts_per_tok": 8,
        "max_position_embeddings": 8192,
        "tie_word_embeddings": True,
    },
    "Qwen1.5-MoE-A2.7B": {"model_type": "qwen2_moe", "architectures": ["Qwen2MoeForCausalLM"]},  # its config's defaults
}
# What stand-ins for a GPU run instead. It exercises the code, and its figures mean nothing.
TOY = LLAMA_3_8B | {"vocab_size": 128, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
TOY |= {"num_attention_heads": 1, "num_key_value_heads": 1}
TOY_MOE = MOE_MODELS["Granite-3.1-1B-A400M"] | TOY | {"num_local_experts": 2, "num_experts_per_tok": 1}
TOY_MOE |= {"architectures": ["GraniteMoeForCausalLM"]}
SIZES = ("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads")
TOY_SIZES = {"linear_num_key_heads": 1, "linear_num_value_heads": 1, "linear_key_head_dim": 8, "head_dim": 16}
TOY_SIZES |= {"linear_value_head_dim": 8, "mamba_num_heads": 1, "mamba_n_heads": 1, "n_groups": 1, "ssm_state_size": 8}
TOY_SIZES |= {"mamba_d_state": 8, "n_routed_experts": 2, "num_experts_per_tok": 1, "n_group": 1, "topk_group": 1}
TOY_SIZES |= dict.fromkeys(("moe_intermediate_size", "moe_shared_expert_intermediate_size", "q_lora_rank"), 32)
TOY_SIZES |= {"shared_intermediate_size": 32, "kv_lora_rank": 32, "index_n_heads": 16, "index_topk": 4}


def _few_layers(kind: str, sizes: tuple[int, ...], **rest: Any) -> Shape:
    """Gives a real model's width, with a small vocabulary so that its few layers take most of a step."""
    common = {"model_type": kind, "architectures": None, "vocab_size": 16_384, "max_position_embeddings": 32_768}
    return common | dict(zip(SIZES, sizes, strict=True)) | rest


_DELTA = {"linear_num_key_heads": 16, "linear_num_value_heads": 48, "linear_key_head_dim": 128, "head_dim": 256}
_DELTA |= {"linear_value_head_dim": 128}
_GRANITE = {"mamba_n_heads": 48, "mamba_d_head": 64, "mamba_d_state": 128, "shared_intermediate_size": 4096}
_GRANITE |= {"num_local_experts": 0}
_NEMOTRON = {"mamba_num_heads": 64, "mamba_head_dim": 64, "n_groups": 8, "ssm_state_size": 128, "head_dim": 128}
_NEMOTRON |= {"moe_intermediate_size": 1856, "moe_shared_expert_intermediate_size": 3712, "num_experts_per_tok": 6}
_GLM = {"q_lora_rank": 768, "kv_lora_rank": 512, "moe_intermediate_size": 1536, "num_experts_per_tok": 4}
_DEEPSEEK = {"q_lora_rank": 1536, "kv_lora_rank": 512, "index_n_heads": 64, "index_topk": 2048}
# A model for each recurrent and latent mixer, with enough layers to hold each kind. They have at most 16 experts.
MIXER_MODELS: dict[str, Shape] = {
    "Qwen3.5-27B": _few_layers("qwen3_5_text", (4, 5120, 17_408, 24, 4), **_DELTA),
    "Nemotron-3-Nano": _few_layers(
        "nemotron_h", (3, 2688, 1856, 32, 2), hybrid_override_pattern="M*E", n_routed_experts=16, **_NEMOTRON
    ),
    "Granite-4.0-H-1B": _few_layers(
        "granitemoehybrid", (3, 1536, 4096, 12, 4), layer_types=["mamba", "attention", "mamba"], **_GRANITE
    ),
    "LFM2-1.2B": _few_layers("lfm2", (3, 2048, 12_288, 32, 8), layer_types=["conv", "full_attention", "conv"]),
    "GLM-4.7-Flash": _few_layers("glm4_moe_lite", (2, 2048, 10_240, 20, 20), n_routed_experts=16, **_GLM),
    "DeepSeek-V3.2": _few_layers("deepseek_v32", (2, 7168, 18_432, 128, 128), **_DEEPSEEK),
}


def toy_of(shape: Shape) -> Shape:
    """Keeps a shape's kinds of layer, at a width that a stand-in for a GPU can run."""
    small = TOY_SIZES | {key: TOY[key] for key in ("vocab_size", *SIZES[1:])}
    return shape | {key: size for key, size in small.items() if key in shape}


def is_known(shape: Shape) -> bool:
    """Tells whether this version of transformers has the shape's family."""
    return shape.get("model_type", "llama") in CONFIG_MAPPING


def best_dtype() -> str:
    return "bfloat16" if local_node("cuda").gpus[0].capability >= KERNEL_CAPABILITY else "float16"


def config_of(shape: Shape) -> PreTrainedConfig:
    config: PreTrainedConfig = AutoConfig.for_model(**{"model_type": "llama"} | shape | {"dtype": best_dtype()})
    return config


def spec_of(shape: Shape, **flags: Any) -> ReplicaSpec:
    """What `shardline serve` would plan on this machine's first GPU."""
    with tempfile.TemporaryDirectory() as folder:
        config_of(shape).save_pretrained(folder)
        settings = ModelSettings(model=folder, load_format="dummy", device="cuda", **flags)
        return replica_spec(settings, resolve_model(settings), share_nodes([local_node("cuda")], 1, 1, None, "cuda"))


def start_random(spec: ReplicaSpec, place: torch.device) -> Runner:
    """A started runner whose weights and KV are the same random numbers every time.

    They are drawn on the device. With no C++ extension, the loader would take minutes to quantize dummy weights.
    """

    def load(weights: Weights, layers: Layers, backend: Backend, *_: object) -> int:
        return _fill(weights, layers, backend, place)

    torch.manual_seed(0)
    with mock.patch("shardline_workers.engine.model_runner.load_weights", load):
        runner = Runner(spec)
    runner.start()
    torch.manual_seed(0)
    for layer in runner.layers.caches:
        assert isinstance(layer.cache, torch.Tensor)
        layer.cache.normal_()
    return runner


def random_weight(
    outputs: int, inputs: int, precision: Precision | None, dtype: torch.dtype, place: torch.device
) -> Weight:
    if not precision:
        return torch.empty(outputs, inputs, dtype=dtype, device=place).normal_(std=DEVIATION)
    half = 1 << precision.bits - 1
    values = torch.randint(-half, half, (outputs, inputs), dtype=torch.int8, device=place)
    scales = (torch.rand(outputs, -(-inputs // precision.group), device=place) + 0.5) * (2 * DEVIATION / half)
    if precision.floating:  # as the quantizer gives them
        values, scales = values.float().to(FP8), scales.log2().round().exp2()
    return Quantized(values, scales.half(), precision.bits, precision.group)


def _fill(weights: Weights, layers: Layers, backend: Backend, place: torch.device) -> int:
    scheme, stacks = weights.scheme, {stack[-1].name: stack for stack in layers.stacks}

    def fill(linear: Linear, precision: Precision | None) -> int:
        outputs = sum(axis.size for axis in linear.outputs.values())
        weight = random_weight(outputs, linear.inputs.size, precision, getattr(torch, weights.dtype), place)
        linear.matrix = backend.pack(weight, torch.zeros(outputs) if linear.biased else None)
        if stack := stacks.get(linear.name):
            backend.stack([each.matrix for each in stack])
        return linear.matrix.nbytes

    for vector in layers.vectors:
        vector.weight = torch.ones(vector.shape)
    vocabulary = layers.vocabulary
    total = fill(vocabulary.table, scheme.vocabulary)
    vocabulary.head.matrix = vocabulary.table.matrix
    total += 0 if vocabulary.tied else fill(vocabulary.head, scheme.vocabulary)
    total += sum(fill(linear, scheme.precision(linear.name, linear.precise)) for linear in layers.linears)
    for derived in layers.derived:
        derived.matrix = backend.pack(derived.compute(backend, getattr(torch, weights.dtype)))
    return total + sum(derived.matrix.nbytes for derived in layers.derived)
