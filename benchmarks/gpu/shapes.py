"""Real models' shapes, and runners that hold random weights of those shapes."""

import tempfile
from typing import Any
from unittest import mock

import torch
from transformers import AutoConfig, PreTrainedConfig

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
        vector.weight = torch.ones(vector.axis.size)
    vocabulary = layers.vocabulary
    total = fill(vocabulary.table, scheme.vocabulary)
    vocabulary.head.matrix = vocabulary.table.matrix
    total += 0 if vocabulary.tied else fill(vocabulary.head, scheme.vocabulary)
    return total + sum(fill(linear, scheme.precision(linear.name, linear.precise)) for linear in layers.linears)
