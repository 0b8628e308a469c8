"""Drafts save steps, and change no bit of an answer, whether they are right or wrong."""

import json
import shutil
from array import array
from random import Random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from adapters import pin, write_adapter
from drafting import draft_at_any_cost
from guided import BAD_WORDS, END, GRAMMAR, LEXICON, check_guided_answers
from overlapping import overlap
from replicas import LocalReplica, make_spec
from shardline_core.errors import SetupError
from shardline_workers.engine import speculator
from shardline_workers.speculation.acceptance import MAX_DRAFT, Acceptance, Guess, Kind
from shardline_workers.speculation.controller import PROBE_STEPS, DraftController
from shardline_workers.speculation.suffixes import LONGEST_MATCH, Histories, guess_from
from tiny import write_model, write_servable_model

GUIDED = {"grammar": GRAMMAR, "stop_tokens": (END,), "submitted": {"lexicon": LEXICON}}
FEW = tuple((token, 30.0) for token in range(4))
SAMPLINGS = [
    {"temperature": 0, "logprobs": 2},
    {"temperature": 0.8, "top_p": 0.9, "logprobs": 0, "frequency_penalty": 0.4, "repetition_penalty": 1.2},
    {"logit_bias": FEW, "bad_words": BAD_WORDS, "presence_penalty": 0.5},
    {"logit_bias": FEW, "stop_tokens": (3,), "min_tokens": 9, "logprobs": 1},
    GUIDED | {"logprobs": 1},
]


@pytest.fixture
def boundless(monkeypatch):
    draft_at_any_cost(monkeypatch)


def check_any_drafts(replica, monkeypatch, seeds):
    """Guesses each answer's true continuation, spoiled at random, under random limits."""
    spec, accepted, rejected = replica.spec, 0, 0
    for seed in seeds:
        random, truths = Random(seed), {}
        requests = [
            (random.choices(range(3, 200), k=random.randint(1, 50)), each | {"seed": seed, "max_tokens": 45})
            for each in random.choices(SAMPLINGS, k=4)
        ]
        replica.restart(replace(spec, speculate=False))
        expected = [replica.answer(prompt, **sampling) for prompt, sampling in requests]
        for (prompt, _), answer in zip(requests, expected, strict=True):
            whole = prompt + answer.tokens
            truths |= {tuple(whole[:end]): whole[end:] for end in range(len(prompt), len(whole) + 1)}

        def guess(texts, tokens, random=random, truths=truths):
            drafts = [*truths[tuple(tokens)], *range(MAX_DRAFT)][: random.randint(0, MAX_DRAFT)]
            drafts = [token if random.random() < 0.85 else random.randrange(6) for token in drafts]
            return Guess(drafts, [Kind("test", 1)] * len(drafts))

        monkeypatch.setattr(speculator, "guess_from", guess)
        limits = {"kv_cache_tokens": random.choice([112, 176, 1024]), "step_tokens": random.choice([9, 40, 512])}
        replica.restart(replace(spec, **limits))
        if seed % 2:
            overlap(replica, **limits)
        answers = [replica.submit(prompt, **sampling) for prompt, sampling in requests]
        replica.finish()
        assert answers == expected
        accepted += sum(each.accepted for each in answers)
        rejected += sum(each.rejected for each in answers)
        for (prompt, _), answer in zip(requests, answers, strict=True):  # no wrong draft has entered the prefix cache
            later = prompt + answer.tokens + [7]
            cached = replica.answer(later, max_tokens=1, logprobs=0)
            assert cached == replica.answer(later, cache_salt="other", max_tokens=1, logprobs=0)
    assert min(accepted, rejected) > 10 * len(seeds)


@pytest.mark.parametrize("quantize", ["none", "int4-32"])
def test_any_drafts_give_the_same_tokens_and_logprobs(model, boundless, monkeypatch, quantize):
    check_any_drafts(LocalReplica(model, quantize=quantize), monkeypatch, range(8))


@pytest.mark.parametrize("family", ["mistral", "qwen3_5_moe_text", "nemotron_h", "lfm2", "deepseek_v32"])
def test_any_drafts_give_the_same_with_every_kind_of_cache(tmp_path, boundless, monkeypatch, family):
    check_any_drafts(LocalReplica(write_model(tmp_path, family=family)), monkeypatch, range(4))


@pytest.mark.parametrize(
    ("family", "draft", "tp"),
    [
        ("llama", "self", 2),
        ("qwen3_5_text", "twin", 1),
        ("mistral", "twin", 1),
        ("lfm2", "self", 1),
        ("llama", "other", 1),
    ],
)
def test_a_draft_model_changes_no_bit_and_is_right_as_often_as_it_is_close(
    tmp_path, boundless, monkeypatch, family, draft, tp
):
    model, random = write_model(tmp_path / "model", family=family), Random(0)
    other = write_model(tmp_path / "other", family="nemotron_h", vocab_size=340) if draft == "other" else model
    replica = LocalReplica(model, tp=tp, quantize="int8", speculate=draft if draft == "self" else str(other))
    requests = [
        (random.choices(range(3, 200), k=random.randint(1, 90)), each | {"max_tokens": 50}) for each in SAMPLINGS
    ]
    replica.restart(replace(replica.spec, speculate=False))
    expected = [replica.answer(prompt, **sampling) for prompt, sampling in requests]
    for tokens in (1024, 160):  # in the smaller caches, both models preempt
        small = replace(replica.spec.draft, kv_cache_tokens=tokens, max_model_len=tokens)
        replica.restart(replace(replica.spec, kv_cache_tokens=2 * tokens if tokens < 512 else tokens, draft=small))
        answers = [replica.submit(prompt, **sampling) for prompt, sampling in requests]
        replica.finish()
        assert answers == expected
    replica.restart()
    monkeypatch.setattr(speculator, "guess_from", lambda *_: Guess())
    for (prompt, sampling), plain in zip(requests[:2], expected, strict=False):  # greedy, and sampled with penalties
        assert (answer := replica.answer(prompt, **sampling)) == plain
        if draft == "twin":  # it has the same int8 weights and draws with the same noise
            assert (answer.accepted > 40, answer.rejected) == (True, 0)
        else:
            assert answer.rejected > 100 if draft == "other" else answer.accepted > 15


def test_a_replica_serves_without_a_draft_model_whose_files_have_gone(model, tmp_path, caplog):
    spec = make_spec(model, tp=2, speculate=str(shutil.copytree(model, tmp_path / "draft")))
    shutil.rmtree(tmp_path / "draft")
    replica = LocalReplica(model, spec)
    assert (bool(spec.draft), replica.spec.draft) == (True, None)
    assert replica.answer([1, 2], max_tokens=5).finish == "length"
    assert "The draft model cannot be loaded" in caplog.text


def test_a_draft_model_that_is_missing_or_has_another_tokenizer_is_refused(tmp_path):
    draft = shutil.copytree(model := write_servable_model(tmp_path / "model"), tmp_path / "draft")
    tokenizer = json.loads((draft / "tokenizer.json").read_text())
    tokenizer["model"]["vocab"] = {piece: index for index, piece in enumerate(sorted(tokenizer["model"]["vocab"]))}
    (draft / "tokenizer.json").write_text(json.dumps(tokenizer))
    with pytest.raises(SetupError, match="has another tokenizer than"):
        make_spec(model, speculate=str(draft))
    with pytest.raises(SetupError, match=r"--speculate takes auto, off, .* cannot use .*nothing"):
        make_spec(model, speculate=str(tmp_path / "nothing"))


def test_a_prediction_and_an_earlier_reply_are_drafts_but_not_for_another_key_or_salt(model, boundless):
    replica, prompt, sampling = LocalReplica(model), [5, 6, 7], {"max_tokens": 40, "seed": 1}
    first = replica.answer(prompt, **sampling)
    again = replica.answer(prompt, **sampling)
    salted = replica.answer(prompt, cache_salt="s", **sampling)
    keyed = replica.answer(prompt, submitted={"key": "k"}, **sampling)
    predicted = replica.answer(prompt, cache_salt="t", submitted={"prediction": first.tokens}, **sampling)
    replica.engine.flush_cache()
    flushed = replica.answer(prompt, **sampling)
    assert first == again == salted == keyed == predicted == flushed
    assert first.accepted == salted.accepted == keyed.accepted == flushed.accepted < 5
    assert min(again.accepted, predicted.accepted) >= 35


def test_the_tokens_that_an_adapter_added_are_no_drafts_once_it_is_gone(model, tmp_path, boundless):
    replica, adapter = LocalReplica(model), pin(write_adapter(tmp_path, model, vocab_size=310), model)
    sampling = {"max_tokens": 9, "logit_bias": ((7, 90.0),), "presence_penalty": 0.1}
    replica.hold(adapter)
    added = replica.answer([5], adapter=adapter, max_tokens=40, logit_bias=((7, 90.0), (305, 90.0)))
    assert set(added.tokens) == {7, 305}
    replica.hold()
    assert replica.answer([5], **sampling).tokens == [7] * 9


def test_the_tokens_that_a_grammar_forces_are_drafts(model, boundless, monkeypatch):
    monkeypatch.setattr(speculator, "guess_from", lambda *_: Guess())
    replica, plain = LocalReplica(model), LocalReplica(model, speculate="off")
    answers = check_guided_answers(replica)
    assert answers == check_guided_answers(plain)
    assert sum(answer.accepted for answer in answers[0]) > 0


@settings(derandomize=True, database=None, deadline=None, max_examples=200)
@given(st.lists(st.integers(0, 2), min_size=1, max_size=90), st.lists(st.integers(0, 2), max_size=60))
def test_a_guess_follows_the_latest_of_the_longest_matches(tokens, text):
    def matched(end):
        most = min(end, len(tokens), LONGEST_MATCH)
        return max(n for n in range(most + 1) if text[end - n : end] == tokens[len(tokens) - n :])

    length, end = max(((matched(end), end) for end in range(1, len(text))), default=(0, 0))
    guess = guess_from({"history": array("i", text)}, array("i", tokens))
    assert list(guess.tokens) == (text[end : end + MAX_DRAFT] if length else [])
    assert len(guess.kinds) == len(guess.tokens)


def test_a_loop_is_guessed_past_the_end_of_the_text_and_an_earlier_reply_is_not():
    tokens, histories = array("i", [9, 1, 2, 1, 2]), Histories()
    assert guess_from({"own": tokens}, tokens).tokens == ([1, 2] * 8)[:MAX_DRAFT]
    for reply in ([1, 2, 3], [4, 5]):
        histories.add("scope", array("i", reply))
    assert guess_from({"history": histories.get("scope")}, tokens).tokens == [3]


def test_a_kind_of_guess_that_keeps_failing_loses_its_chance_and_what_follows_a_mistake_is_not_judged():
    acceptance, guess = Acceptance(), Guess([1, 2], [Kind("first", 0.9), Kind("second", 0.9)])
    for _ in range(100):
        acceptance.observe(guess, [3, 4])
    assert acceptance.chance(guess.kinds[0]) < 0.05
    assert acceptance.chance(guess.kinds[1]) == 0.9


def speed(sequences, chance, row_cost, steps=10 * PROBE_STEPS):
    """Runs a controller on a machine with that cost for each row, and returns its speed beside plain steps'."""
    controller, chances, tokens, seconds = DraftController(0.2), [chance**n for n in range(1, 16)], 0, 0
    for _ in range(steps):
        counts = controller.lengths([chances] * sequences, 128).counts if controller.is_open(sequences) else []
        controller.observe(sequences, sum(counts), took := 1 + sum(counts) * row_cost)
        tokens, seconds = tokens + sequences + sum(sum(chances[:count]) for count in counts), seconds + took
    return tokens / seconds / sequences


@pytest.mark.parametrize("sequences", [1, 4, 16])
@pytest.mark.parametrize("chance", [0.1, 0.4, 0.7, 0.97])
@pytest.mark.parametrize("share", [0.03, 0.3, 1])
def test_the_controller_never_loses_and_finds_most_of_what_there_is_to_gain(sequences, chance, share):
    best = max(sum(chance**n for n in range(count + 1)) / (1 + count * share) for count in range(16))
    assert speed(sequences, chance, share / sequences) >= max(0.97, 0.85 * best if sequences < 16 else 0)


def test_one_streams_drafts_slow_the_others_only_so_far():
    controller = DraftController(0.2)
    controller.observe(2, 0, 1)
    controller.observe(2, 6, 2)
    assert controller.lengths([[0.99] * 15, []], 128).counts == [3, 0]
