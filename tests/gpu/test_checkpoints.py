"""Quantized checkpoints on the GPU, against transformers on their dequantized weights."""

import pytest
import torch

from ggufs import write_gguf
from quantizing import SIZES, check_everywhere, with_tensors, write_gptq
from replicas import LocalReplica, make_spec
from saving import Shards
from shardline_kernels.backends import open_gpu_backend
from shardline_kernels.cuda.device import open_device
from shardline_kernels.cuda.offloader import WeightOffloader
from tiny import Oracle, write_model

ON_GPU = torch.cuda.is_available()
PROMPT = [(7 * i * i + 3) % 37 for i in range(300 if ON_GPU else 2)]
SMALL = {"num_hidden_layers": 1, "num_attention_heads": 1, "num_key_value_heads": 1, "vocab_size": 40}
SMALL |= {"hidden_size": 32, "head_dim": 32, "intermediate_size": 32}


def mixed(wide, narrow):
    """As in a Q4_K_M file, so that q, k and v are a stack."""
    return lambda *paths: write_gguf(*paths, lambda name: wide if "v_proj" in name or "w2" in name else narrow)


WRITERS = {
    "gguf": ("llama", mixed("Q5_1", "Q4_0")),
    "k-quants": ("llama", mixed("Q6_K", "Q4_K")),
    "k-quant experts": ("mixtral", mixed("Q6_K", "Q5_K")),
    "act-order": ("llama", lambda *paths: write_gptq(*paths, group_size=64, desc_act=True)),
    "awq": ("llama", lambda *paths: write_gptq(*paths, method="awq", version="GEMM")),
}

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's numpy, on infinities


@pytest.mark.parametrize("kind", WRITERS if ON_GPU else ["gguf"])
def test_a_checkpoint_answers_as_its_weights(tmp_path, gpu, kind):
    family, write = WRITERS[kind]
    plain = write_model(tmp_path / "plain", family=family, **SIZES | {"intermediate_size": 256} if ON_GPU else SMALL)
    weights = write(plain, source := tmp_path / "quantized")
    with LocalReplica(None, make_spec(source, gpu=gpu, dtype="float16", max_running=1, step_tokens=280)) as replica:
        answer = replica.answer(PROMPT, max_tokens=10 if ON_GPU else 2, score_prompt=True, logprobs=0)
    ours = torch.tensor([entry.chosen for entry in answer.prompt_logprobs + answer.logprobs])
    exact = torch.tensor(Oracle(with_tensors(plain, tmp_path / "wide", weights)).logprobs(PROMPT + answer.tokens))
    assert (ours - exact).abs().mean() < 0.02  # activations are float16


@pytest.mark.parametrize("backend", ["auto", "reference"])
@pytest.mark.parametrize("kind", ["k-quants", "act-order"])
def test_a_checkpoint_is_held_exactly_at_any_tp_and_through_a_save(tmp_path, monkeypatch, kind, backend):
    family, write = WRITERS[kind]
    weights = write(write_model(tmp_path / "plain", family=family, **SIZES), source := tmp_path / "quantized")
    expected = Shards(source, "reference", dtype="float32").checksum

    def open_on_gpu(*_):
        return open_gpu_backend(backend, WeightOffloader(open_device()), torch.float32, False, None)

    monkeypatch.setattr("saving.open_backend", open_on_gpu)
    check_everywhere(source, weights, tmp_path)
    assert Shards(tmp_path / "save", tp=2).checksum == expected
