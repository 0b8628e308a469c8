"""The estimate of a rank's weights, against what the kernels hold."""

import dataclasses

import pytest
import torch

from saving import resolve
from shardline_cluster.sizing.gpus import GpuCapacity, padding_bytes
from shardline_kernels.backends import open_gpu_backend
from shardline_kernels.cuda.device import open_device
from shardline_kernels.cuda.offloader import WeightOffloader
from shardline_workers.checkpoints.loader import load_weights
from shardline_workers.models.decoder import build_model
from shardline_workers.models.sharding import Shard
from tiny import write_model


@pytest.mark.parametrize("family", ["llama", "qwen2_moe", "qwen3_moe", "granitemoe", "smollm3", "olmo2"])
@pytest.mark.parametrize("scheme", ["none", "int8", "int4-32"])
def test_narrow_matrices_take_the_bytes_that_were_planned(tmp_path, gpu, family, scheme):
    backend = open_gpu_backend("auto", WeightOffloader(open_device()), torch.float16, False, None)
    write_model(tmp_path, family=family, attention_bias=False, mlp_bias=False)  # the estimate leaves biases out
    weights = resolve(tmp_path, quantize=scheme, dtype="float16", tp=2).weights
    layers = build_model(Shard(weights.architecture, 0, 2)).layers
    held = load_weights(weights, layers, backend, 1, lambda *_: None)
    assert weights.rank_bytes(0) + padding_bytes(weights) == pytest.approx(held, rel=0.02)

    new, old = (GpuCapacity(dataclasses.replace(gpu, capability=(major, 0)), 0.9, 1, 1) for major in (8, 7))
    assert new.fixed_bytes(weights) - old.fixed_bytes(weights) == padding_bytes(weights)
