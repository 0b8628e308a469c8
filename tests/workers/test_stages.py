"""Pipeline stages give the bits of a single stage, whatever the model and whatever else happens."""

from functools import cache
from itertools import combinations, pairwise
from random import Random

import pytest
from msgspec.structs import replace

import towers
from adapters import pin, write_adapter
from circumstances import SEEDED, check_every_circumstance, tokens
from drafting import draft_at_any_cost
from encoders import PoolingReplica, prompts, write_pooling_model
from guided import END, GRAMMAR, LEXICON, check_guided_answers
from mtp_heads import Head, draft_with_the_head_alone
from replicas import LocalReplica, make_spec
from saving import Shards
from shardline_core.errors import SetupError
from shardline_core.messages import Cancel
from shardline_workers.engine import speculator
from shardline_workers.models.stages import StepShape, _layer_costs, balance_stages
from shardline_workers.speculation.acceptance import Guess, Kind
from tiered import Tiered
from tiny import FAMILIES, SIZES, Oracle, write_model
from updates import Trainer, update

PROMPT = tokens(45, 0)  # past the windows and an indexer's picks
SCORED = SEEDED | {"max_tokens": 6, "score_prompt": True}
SHARING = {"num_hidden_layers": 6, "layer_types": ["sliding_attention", "full_attention"] * 3}
DEEPER = {"gemma4_text": SHARING, "gemma4_unified_text": SHARING, "glm_moe_dsa": {"num_hidden_layers": 5}}


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    """Gives a family's model with room for three stages."""

    @cache
    def write(family="llama", mtp=False, **config):
        layers = max((SIZES | FAMILIES.get(family, {}))["num_hidden_layers"], 3)
        config = {"num_hidden_layers": layers} | DEEPER.get(family, {}) | config
        folder = write_model(tmp_path_factory.mktemp(family), family=family, **config)
        return Head(family).add_to(folder) if mtp else folder

    return write


def answers(model, **flags):
    with LocalReplica(model, step_tokens=20, **flags) as replica:
        found = [replica.submit(PROMPT[skip:], **SCORED) for skip in (0, 20, 44)]
        replica.finish()
    assert [each.finish for each in found] == ["length"] * 3
    return found


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_has_the_same_bits_in_two_and_three_stages(written, family):
    number = list(FAMILIES).index(family)
    flags = {"tp": 1 + number % 2, "quantize": ["none", "int8", "int4-32"][number % 3]}
    model = written(family)
    assert answers(model, **flags) == answers(model, pp=2, **flags) == answers(model, pp=3, **flags)


@pytest.mark.parametrize(("family", "flags"), [("llama", {"backend": "reference"}), ("starcoder2", {})])
def test_the_reference_back_end_and_the_eager_runner_match_transformers_in_stages(written, family, flags):
    oracle = Oracle(written(family))
    for tp, pp in (1, 3), (2, 2):
        answer = answers(written(family), tp=tp, pp=pp, **flags)[0]
        ours = [each.chosen for each in answer.prompt_logprobs + answer.logprobs]
        assert ours == pytest.approx(oracle.logprobs(PROMPT + answer.tokens), abs=2e-4)


@pytest.mark.parametrize("family", ["llama", "gemma4_text", "starcoder2"])
def test_each_rank_holds_only_what_was_planned_for_it(written, family):
    with LocalReplica(written(family), tp=2, pp=3, backend="reference") as replica:  # which pads no matrix
        weights = replica.spec.weights
        assert weights.version == replace(weights, pp=1).version
        assert weights.kv_bytes_per_token == replace(weights, pp=1).kv_bytes_per_token
        for rank, runner in enumerate(replica.runners):
            assert runner.weight_bytes == pytest.approx(weights.rank_bytes(rank), rel=0.08)


def test_stages_in_processes_meet_every_circumstance_and_a_dead_one_is_an_error(written):
    prompt, sampling = tokens(100, 0), SEEDED | {"max_tokens": 36}
    expected = LocalReplica(written()).answer(prompt, **sampling)
    with LocalReplica(written(), pp=2, processes=True) as replica:
        check_every_circumstance(replica, prompt, sampling, expected)
        replica.followers[0].process.kill()
        with pytest.raises(SetupError, match="A rank ended"):
            replica.answer(prompt, **sampling)


def test_every_stage_has_a_batch_and_the_decodes_are_shared_evenly(written, monkeypatch):
    replica, fed = LocalReplica(written(), pp=3, speculate="off"), []
    feed = replica.feed
    monkeypatch.setattr(
        replica, "feed", lambda batch: (fed.append((len(batch.tokens), replica.engine.in_flight)), feed(batch))
    )
    found = [replica.submit([5 + seed], max_tokens=30, seed=seed) for seed in range(12)]
    while len(found[0].tokens) < 20:
        replica.step()
    assert set(fed[-30:]) == {(4, 2)}
    assert max(len(each.tokens) for each in found) - min(len(each.tokens) for each in found) <= 2
    replica.finish()
    fed.clear()
    replica.answer(tokens(256, 1), max_tokens=1)  # it would fit one step
    assert fed == [(64, 0), (64, 1), (64, 2), (64, 2)]


def random_request(random, earlier):
    prompt = random.choice(earlier)[:50] if earlier and random.random() < 0.5 else []
    prompt += random.choices(range(8), k=random.choice([1, 2, 14, 15, 16]))
    sampling = {"max_tokens": random.choice([0, 1, 2, 17, 30]), "seed": random.getrandbits(64), "logprobs": 1}
    if random.random() < 0.2:
        return prompt, sampling | {"grammar": GRAMMAR, "stop_tokens": (END,), "submitted": {"lexicon": LEXICON}}
    sampling |= {"logit_bias": tuple((token, 8.0) for token in range(8)), "stop_tokens": random.choice([(), (1,)])}
    sampling |= {
        "submitted": {"background": random.random() < 0.2, "key": random.choice("ab"), "request": len(earlier) + 1}
    }
    return prompt, sampling | {"score_prompt": random.random() < 0.2, "frequency_penalty": 0.3}


@pytest.mark.parametrize(("family", "pp"), [("llama", 3), ("gemma3_text", 2), ("qwen3_next", 2), ("nemotron_h", 3)])
def test_drafts_preemptions_and_cancels_in_a_full_pipeline_change_no_bit(written, monkeypatch, family, pp):
    check_random_traffic(
        LocalReplica(written(family), speculate="off"), LocalReplica(written(family), pp=pp), monkeypatch, pp
    )


def check_random_traffic(single, replica, monkeypatch, seed):
    random, texts, truths, requests, cancelled = Random(seed), [], {}, {}, {}

    def guess(_, known):
        drafts = [each if random.random() < 0.8 else 0 for each in truths.get(tuple(known), [])[: random.randrange(6)]]
        return Guess(drafts, [Kind("test", 1)] * len(drafts))

    draft_at_any_cost(monkeypatch)
    monkeypatch.setattr(speculator, "guess_from", guess)
    replica.restart(replace(replica.spec, kv_cache_tokens=112, step_tokens=random.choice([7, 40])))
    for _ in range(50):
        prompt, sampling = random_request(random, texts)
        expected, answer = single.answer(prompt, **sampling), replica.submit(prompt, **sampling)
        texts.append(whole := prompt + expected.tokens)
        truths |= {tuple(whole[:end]): whole[end:] for end in range(len(prompt), len(whole))}
        requests[max(replica.answers)] = answer, expected
        for _ in range(random.randrange(12)):
            replica.step()
        if random.random() < 0.2 and not requests[number := random.choice(list(requests)[-4:])][0].finish:
            replica.engine.handle(Cancel(number))
            cancelled[number] = len(requests[number][0].tokens)
    replica.finish()
    for number, (answer, expected) in requests.items():
        if number in cancelled:
            assert (answer.tokens, answer.finish) == (expected.tokens[: cancelled[number]], None)
        else:
            assert answer == expected
    assert replica.report.load.preemptions and replica.engine.load.kv_use == 0
    assert min(sum(each.accepted for each, _ in requests.values()), sum(each.rejected for each, _ in requests.values()))


def test_grammars_and_bad_words_give_the_same_answers(written):
    assert check_guided_answers(LocalReplica(written(), pp=3, kv_cache_tokens=96)) == check_guided_answers(
        LocalReplica(written())
    )


@pytest.mark.parametrize(("family", "speculate"), [("llama", "self"), ("deepseek_v3", "mtp"), ("qwen3_next", "mtp")])
def test_a_draft_model_or_an_mtp_head_drafts_in_the_last_stage_as_it_does_alone(
    written, monkeypatch, family, speculate
):
    draft_with_the_head_alone(monkeypatch)
    model, few = written(family, speculate == "mtp"), {"logit_bias": tuple((token, 30.0) for token in range(3))}
    found = []
    for pp in 1, 2, 3:
        with LocalReplica(model, tp=2, pp=pp, speculate=speculate) as replica:
            alone = replica.answer(PROMPT, max_tokens=20, logprobs=1, **few)
            together = [replica.submit(PROMPT[seed:], max_tokens=20, seed=seed, logprobs=1, **few) for seed in range(4)]
            replica.finish()
        assert all(each.accepted for each in together)
        found.append((alone, alone.accepted, alone.rejected, together))
    assert found[0] == found[1] == found[2]


@pytest.mark.parametrize("family", ["llama", "nemotron_h"])
def test_an_answer_fails_over_from_any_step_to_any_number_of_stages(written, family):
    first, *others = (LocalReplica(written(family), pp=pp, step_tokens=16) for pp in (2, 1, 3))
    expected = others[0].answer(PROMPT, **SCORED)
    for steps in range(14):
        first.engine.empty_pipeline()
        first.restart()
        answer = first.submit(PROMPT, **SCORED)
        for _ in range(steps):
            first.step()
        first.answers.clear()
        if not answer.finish:
            others[steps % 2].resume(PROMPT, answer, **SCORED)
        assert answer == expected


@pytest.mark.parametrize("family", ["qwen3_vl_moe", "gemma3"])  # the first adds to its first layers' rows
def test_images_have_the_same_bits(tmp_path, family):
    model, found = towers.write_model(tmp_path, family), []
    for pp in 1, 2:
        with towers.SeeingReplica(model, pp=pp, step_tokens=40) as replica:
            found.append(replica.answer(replica.prompt(9, towers.picture(130, 75), 4), max_tokens=5, logprobs=1))
    assert found[0] == found[1] and found[0].finish == "length"


@pytest.mark.parametrize("family", ["bert", "modernbert", "qwen3"])
def test_embeddings_have_the_same_bits(tmp_path, family):
    write_pooling_model(tmp_path, family)
    found = []
    for pp in 1, 2:
        with PoolingReplica(tmp_path, tp=2, pp=pp, step_tokens=32) as replica:
            found.append(replica.pool(prompts(1, 7, 16, 33, 90)).tobytes())
    assert found[0] == found[1]


@pytest.mark.filterwarnings("ignore::UserWarning")  # PEFT's advice
@pytest.mark.parametrize("tied", [False, True])
def test_an_adapter_that_changes_layers_and_vocabulary_has_the_same_bits(written, tmp_path, tied):
    model, found = written(tie_word_embeddings=tied), []
    folder = write_adapter(tmp_path, model, 2, 310, target_modules=["q_proj", "down_proj", "embed_tokens", "lm_head"])
    for pp in 1, 3:
        with LocalReplica(model, pp=pp) as replica:
            replica.hold(adapter := pin(folder, model))
            found.append([replica.submit([305, *PROMPT], adapter=adapter, **SCORED), replica.submit(PROMPT, **SCORED)])
            replica.finish()
    assert found[0] == found[1]


@pytest.mark.parametrize(
    ("family", "config", "flags"),
    [
        ("llama", {"tie_word_embeddings": True}, {"quantize": "int4-32"}),
        ("gemma4_text", {}, {}),
        ("deepseek_v3", {"mtp": True}, {"speculate": "mtp"}),
    ],
)
def test_a_save_loads_at_any_tp_and_pp(written, tmp_path, family, config, flags):
    staged = Shards(model := written(family, **config), tp=2, pp=3, **flags)
    flags.pop("quantize", None)
    assert (
        Shards(staged.save(tmp_path), **flags).checksum
        == Shards(tmp_path, tp=3, pp=2, **flags).checksum
        == staged.checksum
    )
    assert answers(tmp_path, pp=2, **flags) == answers(model, quantize=staged.weights.scheme.name, **flags)


def test_a_trainers_update_reaches_every_stage_in_place(written, tmp_path):
    trainer = Trainer(model := written("qwen3_next"))
    with LocalReplica(None, spec := make_spec(model, pp=3)) as replica:
        update(replica, spec, trainer.step())
        runners = replica.runners
        update(replica, spec, trainer.step())
        assert replica.runners == runners
        assert replica.answer(PROMPT, **SCORED) == LocalReplica(trainer.save(tmp_path)).answer(PROMPT, **SCORED)


@pytest.mark.parametrize("family", ["gemma3_text", "nemotron_h"])
def test_stored_blocks_serve_any_number_of_stages(written, tmp_path, family):
    prompt, asked = tokens(300, 0), SEEDED | {"max_tokens": 5}
    for salt, (first, second) in enumerate([(3, 1), (1, 2)]):
        with Tiered(written(family), store=tmp_path, tp=2, pp=first) as writer:
            expected = writer.answer(prompt, cache_salt=str(salt), **asked)
        with Tiered(written(family), store=tmp_path, tp=2, pp=second) as reader:
            assert (answer := reader.answer(prompt, cache_salt=str(salt), **asked)) == expected
            assert answer.cached_tokens == 288


def test_no_other_cuts_have_a_cheaper_costliest_stage(written):
    model = make_spec(written("nemotron_h")).weights.architecture
    for seed in range(20):
        random = Random(seed)
        specs = tuple(random.choices(model.layer_specs, k=9))
        model = replace(model, layer_specs=specs + model.layer_specs[2:3], vocab_size=random.choice([300, 3000]))
        step, pp = StepShape(random.choice([1, 64]), 1, 2), random.randint(2, 5)
        costs = _layer_costs(model, step)

        def worst(cuts, costs=costs):
            return max(sum(costs[start:end]) for start, end in pairwise([0, *cuts, 10]))

        assert worst(balance_stages(model, pp, step)) == pytest.approx(
            min(map(worst, combinations(range(1, 10), pp - 1)))
        )


@pytest.mark.parametrize(
    ("family", "pp", "message"),
    [
        ("llama", 4, r"the model has 3 layer\(s\). Use --pp 3 or less"),
        ("gemma4_text", 4, "must be in one stage. Use --pp 3"),
    ],
)
def test_too_many_stages_are_refused_before_anything_loads(written, family, pp, message):
    with pytest.raises(SetupError, match=message):
        make_spec(written(family), pp=pp)
