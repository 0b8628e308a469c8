"""`LLM.update_weights`, on a tiny model."""

import threading

import numpy as np
import psutil
import pytest
import torch

from adapters import write_adapter
from shardline import LLM, SetupError
from tiny import write_servable_model
from updates import Trainer

PROMPT = list(range(100, 140))
UP = "model.layers.1.mlp.up_proj.weight"
SETTINGS = {"tp": 2, "threads": 1, "dtype": "float16", "kv_cache_tokens": 1024}


def answer(llm, **fields):
    [result] = llm.generate(PROMPT, max_tokens=4, temperature=0, logprobs=1, ignore_eos=True, **fields)
    return result.token_ids, result.logprobs


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_servable_model(tmp_path_factory.mktemp("model"), hidden_size=24, tie_word_embeddings=True)


@pytest.fixture(scope="module")
def trainer(model):
    return Trainer(model)


@pytest.fixture(scope="module")
def llm(model):
    with LLM(model, **SETTINGS) as llm:
        yield llm


def test_an_update_gives_the_bits_of_a_fresh_model_and_uses_no_block_of_the_old(llm, trainer, tmp_path):
    before, old = answer(llm), llm.version
    assert llm.update_weights(trainer.step()) == llm.version != old
    assert llm.generate(PROMPT, max_tokens=1)[0].cached_tokens == 0
    with LLM(trainer.save(tmp_path), **SETTINGS) as fresh:
        assert before != answer(llm) == answer(fresh)


def through_one_buffer(tensors):
    """As a trainer that gathers each parameter in turn does."""
    buffer = torch.empty(max(each.numel() for each in tensors.values()))
    for name, each in tensors.items():
        yield name, buffer[: each.numel()].view(each.shape).copy_(each.detach())


FORMS = {
    "doubles": lambda tensors: [(name, each.double()) for name, each in tensors.items()],
    "arrays": lambda tensors: {name: each.detach().numpy() for name, each in tensors.items()},
    "strided": lambda tensors: {name: each.t().contiguous().t() for name, each in tensors.items()},
    "compiled ddp": lambda tensors: {f"_orig_mod.module.{name}": each for name, each in tensors.items()},
    "value head": lambda tensors: (
        {f"pretrained_model.{name}": each for name, each in tensors.items()} | {"v_head.summary.bias": torch.ones(1)}
    ),
    "one buffer": through_one_buffer,
}


@pytest.mark.parametrize("form", FORMS)
def test_tensors_may_come_in_any_form_that_a_trainer_has(llm, trainer, form):
    llm.update_weights(FORMS[form](dict(trainer.step())))
    got = answer(llm)
    llm.update_weights(trainer.model.state_dict())
    assert got == answer(llm)


def with_last(tensor, value):
    changed = tensor.detach().clone()
    changed[-1, -1] = value
    return changed


FAULTS = {
    f"lacks the tensor {UP}": lambda tensors: {name: each for name, each in tensors.items() if name != UP},
    "has the tensor model.upp.weight, which": lambda tensors: tensors | {"model.upp.weight": torch.ones(2)},
    rf"{UP} has the shape \[24, 200\]": lambda tensors: tensors | {UP: tensors[UP].T},
    f"{UP} has a value that is not finite": lambda tensors: tensors | {UP: with_last(tensors[UP], np.nan)},
    f"tensor {UP} has a value that is not": lambda tensors: tensors | {UP: with_last(tensors[UP].bfloat16(), -np.inf)},
    f"{UP} has a value that is too large for float16": lambda tensors: tensors | {UP: with_last(tensors[UP], -7e4)},
    f"has the tensor {UP} twice": lambda tensors: [*tensors.items(), (UP, tensors[UP])],
    f"{UP}' must be one of floats; got torch.int64": lambda tensors: tensors | {UP: tensors[UP].long()},
    f"{UP}' is on the meta device": lambda tensors: tensors | {UP: tensors[UP].to("meta")},
    "Each item must be a name and a tensor": lambda tensors: tensors.values(),
    "lacks the tensor model.layers.0": lambda _: [],
    "got a NoneType": lambda _: None,
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_bad_update_is_refused_by_name_and_changes_nothing(llm, trainer, message):
    before, version = answer(llm), llm.version
    with pytest.raises(SetupError, match=message):
        llm.update_weights(FAULTS[message](dict(trainer.step())))
    assert llm.generate(PROMPT, max_tokens=1)[0].cached_tokens == 32
    assert (answer(llm), llm.version) == (before, version)


def test_updates_leak_no_memory_threads_or_descriptors(llm, trainer):
    def use_after(updates):
        for _ in range(updates):
            llm.update_weights(trainer.model.named_parameters())
        return psutil.Process().memory_info().rss, threading.active_count(), psutil.Process().num_fds()

    before, after = use_after(3), use_after(20)
    assert after[0] - before[0] < 12 << 20  # each update has 4.7 MB, and a replica's weights 2.4 MB
    assert after[1] <= before[1] and after[2] <= before[2]


def test_adapters_and_a_draft_of_the_model_itself_follow_an_update(model, trainer, tmp_path):
    settings = {"adapters": {"tuned": write_adapter(tmp_path / "tuned", model)}, "speculate": "self", "threads": 1}
    with LLM(model, **settings) as llm:
        llm.update_weights(trainer.step())
        assert llm._replica.spec.draft.weights.source == llm._replica.spec.weights.source
        with LLM(trainer.save(tmp_path / "last"), **settings) as fresh:
            assert answer(llm) != answer(llm, model="tuned") == answer(fresh, model="tuned")


def test_a_draft_model_in_the_start_cache_is_not_written_to(model, trainer, tmp_path):
    with LLM(model, speculate=str(model), threads=1) as llm:
        llm.update_weights(trainer.step())
        runners = llm._replica.runners
        llm.update_weights(trainer.step())
        assert llm._replica.runners == runners and llm._replica.spec.draft
        with LLM(trainer.save(tmp_path), threads=1) as fresh:
            assert answer(llm) == answer(fresh)
