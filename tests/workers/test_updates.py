"""A trainer's tensors replace a running replica's weights. tests/cli/test_llm_updates.py has the refusals."""

import gc
import weakref

import pytest
import torch
from transformers import AutoModelForImageTextToText

import towers
from replicas import LocalReplica, make_spec
from shardline_core.errors import SetupError
from tiered import Tiered, wait_for_every_copy
from tiny import write_model
from updates import Trainer, update

PROMPT = list(range(3, 40))
# Between them these have every kind of vector, derived matrix, buffer and stack of experts.
KINDS = ("qwen3", "gemma4_text", "gpt_oss", "llama4_text", "deepseek_v32", "qwen3_next", "nemotron_h", "lfm2_moe")


def answer(replica):
    return replica.answer(PROMPT, max_tokens=3, temperature=0, logprobs=2)


@pytest.mark.parametrize("family", KINDS)
def test_updates_give_the_bits_of_a_fresh_replica(tmp_path, family):
    trainer = Trainer(model := write_model(tmp_path / "first", family=family))
    with LocalReplica(None, spec := make_spec(model, tp=2)) as replica:
        matrices = [weakref.ref(each) for each in replica.runners[0].layers.matrices]
        gc.disable()  # an update runs no collection, so a cycle would keep the old weights
        try:
            update(replica, spec, trainer.step())
            assert not any(each() for each in matrices)
        finally:
            gc.enable()
        before, runners = answer(replica), replica.runners
        update(replica, spec, trainer.step())
        assert replica.runners == runners
        with LocalReplica(trainer.save(tmp_path / "last"), tp=2) as fresh:
            assert before != answer(replica) == answer(fresh)


@pytest.mark.parametrize("flags", [{"quantize": "int4-32"}, {"dtype": "bfloat16", "backend": "reference"}], ids=str)
def test_an_update_is_written_into_the_layout_and_recording_that_are_there(tmp_path, flags):
    trainer = Trainer(model := write_model(tmp_path / "first", family="granitemoe"))
    with LocalReplica(None, spec := make_spec(model, **flags)) as replica:
        update(replica, spec, trainer.step())
        recording, matrix = replica.runners[0].forward, replica.runners[0].layers.linears[0].matrix
        update(replica, spec, trainer.step())
        assert replica.runners[0].forward is recording and replica.runners[0].layers.linears[0].matrix is matrix
        with LocalReplica(trainer.save(tmp_path / "last"), **flags) as fresh:
            assert answer(replica) == answer(fresh)


@pytest.mark.parametrize("earlier_updates", [0, 1])
def test_finite_weights_whose_logits_overflow_are_swapped_out_again(tmp_path, earlier_updates):
    trainer = Trainer(model := write_model(tmp_path))
    with LocalReplica(None, spec := make_spec(model, tp=2)) as replica:
        for _ in range(earlier_updates):
            update(replica, spec, trainer.step())
        before, version, tensors = answer(replica), replica.spec.version, dict(trainer.step())
        huge = {name: torch.full_like(tensors[name], 3e38) for name in ("model.norm.weight", "lm_head.weight")}
        with pytest.raises(SetupError, match="logits in a test step were not finite"):
            update(replica, spec, tensors | huge)
        assert (answer(replica), replica.spec.version) == (before, version)


def test_a_head_that_the_trainer_unties_is_used(tmp_path):
    trainer = Trainer(model := write_model(tmp_path, tie_word_embeddings=True))
    with LocalReplica(None, spec := make_spec(model)) as replica:
        update(replica, spec, tensors := dict(trainer.step()))
        tied = answer(replica)
        update(replica, spec, tensors | {"lm_head.weight": -tensors["model.embed_tokens.weight"]})
        assert answer(replica).tokens != tied.tokens
        update(replica, spec, trainer.model.state_dict())
        assert answer(replica) == tied


def test_no_tier_gives_a_block_of_other_weights(tmp_path, monkeypatch):
    wait_for_every_copy(monkeypatch)
    trainer = Trainer(model := write_model(tmp_path / "first"))
    with Tiered(model, 0.01, tmp_path / "store") as replica:
        spec = replica.spec
        for _ in range(3):
            assert answer(replica).cached_tokens == 0
            replica.restart()
            assert answer(replica).cached_tokens == 32  # from the store
            replica.stop()
            replica.backing = None
            update(replica, spec, trainer.step())
        with LocalReplica(trainer.save(tmp_path / "last")) as fresh:
            assert answer(replica) == answer(fresh)


def test_a_vision_tower_is_updated_whole_or_not_at_all(tmp_path):
    def seen(replica):
        return replica.score(replica.prompt(3, towers.picture(40, 30), 3))

    trainer = Trainer(model := towers.write_model(tmp_path / "first", "gemma4"), AutoModelForImageTextToText)
    with towers.SeeingReplica(None, spec := make_spec(model)) as replica:
        for _ in range(2):
            update(replica, spec, tensors := dict(trainer.step()))  # its buffers are not among these
            with towers.SeeingReplica(trainer.save(tmp_path / "last")) as fresh:
                assert seen(replica) == (expected := seen(fresh)) != []
        del tensors[next(name for name in tensors if "vision_tower" in name)]
        with pytest.raises(SetupError, match="lacks the vision tower's tensor"):
            update(replica, spec, tensors)
        assert seen(replica) == expected


def test_the_eager_runner_takes_updates(tmp_path):
    trainer = Trainer(model := write_model(tmp_path / "first", family="olmoe"))
    with LocalReplica(None, spec := make_spec(model)) as replica:
        update(replica, spec, trainer.step())
        with LocalReplica(trainer.save(tmp_path / "last")) as fresh:
            assert answer(replica) == answer(fresh)
