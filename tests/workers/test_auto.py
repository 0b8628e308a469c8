"""`--quantize auto`: its measurements and its rule."""

import pytest
import torch
from msgspec.structs import replace
from safetensors.torch import load_file, save_file

from replicas import LocalReplica, make_spec
from shardline_workers.checkpoints.schemes import INT4, INT8, Scheme
from shardline_workers.checkpoints.sensitivity import Sensitivity, choose_scheme, measure_sensitivity
from shardline_workers.models.sharding import Shard
from tiny import Oracle, write_model, write_servable_model

TOKENS = [(11 * i * i + i) % 301 for i in range(200)]
MATRICES = [
    Sensitivity("model.layers.0.mlp.down_proj", 100, 5.0),
    Sensitivity("model.layers.0.self_attn.o_proj", 100, 0.1),
    Sensitivity("model.layers.1.mlp.down_proj", 200, 6.0),
    Sensitivity("model.layers.1.self_attn.o_proj", 400, 0.2),
]


@pytest.mark.parametrize(
    ("speedup", "spare_bytes", "wider"),
    [(1.7, 10**6, [0, 2]), (1.7, 120, [0]), (1.7, -5, []), (1.05, 10**6, [0, 1, 2, 3]), (1.05, 200, [0, 1, 2])],
)
def test_the_rule_weighs_error_speed_and_memory(speedup, spare_bytes, wider):
    scheme = choose_scheme(MATRICES, speedup, spare_bytes)
    assert [scheme.precision(matrix.name) for matrix in MATRICES] == [INT8 if i in wider else INT4 for i in range(4)]


def test_the_choice_is_spelled_out():
    assert choose_scheme(MATRICES, 1.7, 10**6).describe() == (
        "int4-32, with int8 for the embedding and head; mlp.down_proj of layers 0, 1"
    )


def test_the_measured_divergences_add_up_to_the_real_one(model):
    matrices = measure_sensitivity(make_spec(model).weights, TOKENS, threads=1)
    spec = make_spec(model, backend="reference")
    rounded = LocalReplica(model, spec=replace(spec, weights=replace(spec.weights, scheme=Scheme("", INT4))))
    pairs = zip(rounded.score(TOKENS), Oracle(model).logprobs(TOKENS), strict=True)
    real = torch.tensor([ours - exact for ours, exact in pairs]).square().mean().item() / 2
    assert sum(matrix.divergence for matrix in matrices) == pytest.approx(real, rel=0.4)
    assert sum(matrix.weights for matrix in matrices) == Shard(spec.weights.architecture).layer_weights


def test_a_matrix_with_outliers_is_found(tmp_path):
    file = write_model(tmp_path) / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    tensors["model.layers.1.mlp.down_proj.weight"][:, ::32] *= 50  # these swamp their groups' scales
    tensors["model.layers.1.mlp.up_proj.weight"][::32] /= 50
    save_file(tensors, file)
    matrices = measure_sensitivity(make_spec(tmp_path).weights, TOKENS, threads=1)
    assert max(matrices, key=lambda matrix: matrix.divergence).name == "model.layers.1.mlp.down_proj"


def test_auto_is_closer_than_int4_and_holds_the_same_weights_at_every_tp(tmp_path):
    exact = torch.tensor(Oracle(write_servable_model(tmp_path)).logprobs(TOKENS))
    auto, int4 = (LocalReplica(tmp_path, quantize=name, backend="reference") for name in ("auto", "int4-32"))
    assert auto.spec.weights.scheme.wider
    assert (torch.tensor(auto.score(TOKENS)) - exact).norm() < (torch.tensor(int4.score(TOKENS)) - exact).norm()
    sharded = LocalReplica(tmp_path, spec=replace(auto.spec, weights=replace(auto.spec.weights, tp=2)))
    assert sharded.score(TOKENS) == pytest.approx(auto.score(TOKENS), abs=1e-4)
