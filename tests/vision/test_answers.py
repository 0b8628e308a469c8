"""Answers to prompts with images: against transformers, and the same bits whatever else happens."""

import pytest
from msgspec.structs import replace

from replicas import Answer
from shardline_workers.models.multimodal import MULTIMODAL
from towers import FAMILIES, Oracle, SeeingReplica, picture, write_model

PICTURES = picture(130, 75), picture(21, 58), picture(33, 33)
SAMPLING = {"max_tokens": 24, "temperature": 0.9, "seed": 5, "logprobs": 2, "allowed_tokens": tuple(range(3, 290))}
VARIED = ["qwen2_5_vl", "qwen3_vl_moe", "qwen3_5", "gemma3", "gemma4", "idefics3"]


def logprobs(answer):
    return [entry.chosen for entry in answer.prompt_logprobs + answer.logprobs]


def test_every_tower_is_tested():
    assert FAMILIES.keys() == {name for name, wrapper in MULTIMODAL.items() if wrapper.tower}


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_matches_transformers_at_any_tp_size(written, family):
    oracle, expected = Oracle(written(family)), {}
    for tp in (1, 2, 3):
        with SeeingReplica(written(family), tp=tp, step_tokens=200) as replica:
            parts = 9, PICTURES[0], 40, PICTURES[1], PICTURES[2]
            prompt = replica.prompt(*parts, max(20, 600 - len(replica.prompt(*parts).tokens)))
            answer = replica.answer(prompt, score_prompt=True, **SAMPLING | {"allowed_tokens": (), "max_tokens": 4})
        assert (answer.finish, len(prompt.tokens) >= 600) == ("length", True)
        drawn = tuple(answer.tokens)
        expected[drawn] = expected.get(drawn) or oracle.logprobs(prompt, drawn)
        assert logprobs(answer) == pytest.approx(expected[drawn], abs=2e-4)


def test_gemma_4s_smaller_models_read_an_image_from_left_to_right(tmp_path):
    replica = SeeingReplica(write_model(tmp_path, "gemma4", use_bidirectional_attention=None), step_tokens=25)
    prompt = replica.prompt(3, PICTURES[0], 5)
    assert replica.score(prompt) == pytest.approx(Oracle(tmp_path).logprobs(prompt), abs=2e-4)


@pytest.mark.parametrize("taps", [[8, 16, 24], [2, 0, 0, 1, 7]])
def test_deepstack_taps_only_the_layers_that_both_models_have(tmp_path, taps):
    replica = SeeingReplica(write_model(tmp_path, "qwen3_vl", tower={"deepstack_visual_indexes": taps}))
    prompt = replica.prompt(3, PICTURES[2], 5)
    assert replica.score(prompt) == pytest.approx(Oracle(tmp_path).logprobs(prompt), abs=2e-4)


@pytest.mark.parametrize("family", VARIED)
def test_an_answer_has_the_same_bits_whatever_else_happens(written, family):
    flags = {"dtype": "bfloat16", "quantize": "int8"}
    first = SeeingReplica(written(family), **flags)
    prompt = first.prompt(21, PICTURES[0], 3, PICTURES[1], 2)
    expected = first.answer(prompt, **SAMPLING)
    assert len(expected.tokens) == 24

    again = first.answer(prompt, **SAMPLING)
    assert again == expected
    assert again.cached_tokens > prompt.images[0].end

    first.restart(replace(first.spec, step_tokens=1))
    assert first.answer(prompt, **SAMPLING) == expected

    replica = SeeingReplica(written(family), step_tokens=23, threads=3, **flags)
    assert replica.answer(prompt, **SAMPLING) == expected

    replica.restart()
    others = [replica.submit(range(3, 9 + i), max_tokens=20) for i in range(3)]
    others += [replica.submit(replica.prompt(i, each, 4), max_tokens=20) for i, each in enumerate(PICTURES[1:])]
    assert replica.answer(prompt, **SAMPLING) == expected
    assert [other.finish for other in others] == ["length"] * 5

    replica.restart()  # as after a failover
    replica.resume(prompt, resumed := Answer(expected.tokens[:9], expected.logprobs[:9]), **SAMPLING)
    assert resumed == expected

    # An older sequence grows until it has taken the blocks of ours, and the embeddings are lost too.
    first.restart(replace(first.spec, kv_cache_tokens=(room := (len(prompt.tokens) + 24 + 15) // 16 * 16) + 16))
    first.submit([5, 6, 7], max_tokens=room - 3)
    preempted = first.submit(prompt, **SAMPLING)
    while not first.engine.idle and not first.engine.load.preemptions:
        first.step()
    assert first.engine.load.preemptions
    first.engine.flush_cache()
    first.finish()
    assert preempted == expected


@pytest.mark.parametrize("family", ["qwen2_5_vl", "gemma3", "gemma4", "idefics3"])
def test_specks_and_strips_are_read_as_transformers_reads_them(written, family):
    replica = SeeingReplica(written(family), kv_cache_tokens=2048)
    prompt = replica.prompt(1, picture(1, 1), picture(3, 3), picture(1, 150), picture(400, 3), 2)
    assert replica.score(prompt) == pytest.approx(Oracle(written(family)).logprobs(prompt), abs=2e-4)
