"""A checkpoint's own head for multi-token prediction drafts, and changes no bit of an answer."""

from functools import cache
from random import Random

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM
from transformers.modeling_layers import MtpModel

import towers
from adapters import pin, write_adapter
from guided import BAD_WORDS
from mtp_heads import HEADS, Head, HeadOracle, Watched, draft_with_the_head_alone
from overlapping import overlap
from quantizing import with_tensors
from replicas import LocalReplica, make_spec
from saving import Shards, resolve
from shardline_cluster.model.resolve import resolve_model
from shardline_core.errors import SetupError
from shardline_core.settings import ModelSettings
from tiny import tiny_config, write_model

PROMPT = [(7 * i * i + 3) % 290 for i in range(45)]  # longer than an indexer's picks, and near a block's end
FEW = tuple((token, 30.0) for token in range(3))  # among so few tokens, even a random head is often right
SAMPLINGS = [
    {"temperature": 0, "logprobs": 2},
    {"logit_bias": FEW, "temperature": 5, "top_k": 3, "logprobs": 0, "frequency_penalty": 0.4},
    {"logit_bias": FEW, "bad_words": BAD_WORDS, "score_prompt": True},
]


@pytest.fixture(autouse=True)
def head_alone(monkeypatch):
    draft_with_the_head_alone(monkeypatch)


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    """Gives a family's checkpoint with a head, and that head's oracle."""

    @cache
    def write(family):
        model, head = write_model(tmp_path_factory.mktemp(family), family=family), Head(family)
        oracle = HeadOracle(model, head)
        return head.add_to(model), oracle

    return write


@pytest.mark.parametrize(("family", "tp"), list(zip(HEADS, [1, 2, 3, 3, 1, 2, 7, 2, 3], strict=True)))
def test_the_drafts_are_the_heads_own_at_every_depth(written, family, tp):
    model, oracle = written(family)
    Watched(model, tp=tp).check(oracle, PROMPT, 8)


def test_the_oracle_agrees_with_transformers_where_that_has_a_head(written):
    folder, oracle = written("deepseek_v3")
    model = AutoModelForCausalLM.from_pretrained(folder, experts_implementation="eager")
    model._keys_to_ignore_on_load_unexpected = [r"model\.layers\.2\..*"]  # it expects layer 61
    tokens = torch.tensor([PROMPT])
    with torch.no_grad():
        states = model.model(tokens[:, :-1]).last_hidden_state
        positions = torch.arange(1, len(PROMPT))[None]
        _, logits, _ = MtpModel.from_pretrained(model)(tokens[:, 1:], states, None, positions, None)
    torch.testing.assert_close(logits[0], oracle.logits(PROMPT), atol=1e-4, rtol=0)


@pytest.mark.parametrize(("family", "backend"), [("qwen3_5_text", "auto"), ("deepseek_v32", "reference")])
def test_the_head_reads_a_cached_prefix_once_and_in_chunks(written, family, backend):
    model, oracle = written(family)
    replica, first = Watched(model, step_tokens=19, backend=backend), PROMPT * 2
    assert replica.answer(first, max_tokens=1).finish and not replica.rows  # nothing has asked for a draft
    assert replica.check(oracle, first, 11).cached_tokens == 80 < replica.rows
    assert replica.check(oracle, first + PROMPT[:9], 6).cached_tokens == 80 > replica.rows
    assert replica.check(oracle, first[:80] + PROMPT[:20], 7).cached_tokens == 80 > replica.rows  # it parts there


@pytest.mark.parametrize(("family", "quantize"), [("qwen3_5_moe_text", "int4-32"), ("glm_moe_dsa", "none")])
def test_an_answer_keeps_its_bits_in_a_batch_with_an_adapter_and_after_preemption(written, tmp_path, family, quantize):
    (model, _), random, flags = written(family), Random(0), {"quantize": quantize, "dtype": "bfloat16"}
    plain, replica = (LocalReplica(model, speculate=each, **flags) for each in ("off", "mtp"))
    assert plain.spec.version == replica.spec.version
    adapter = pin(write_adapter(tmp_path, model, target_modules=["o_proj"]), model)
    requests = [
        (random.choices(range(3, 200), k=random.randint(1, 60)), each | {"max_tokens": 35, "adapter": own})
        for each in SAMPLINGS
        for own in (None, adapter)
    ]
    for each in (plain, replica):
        each.hold(adapter)
    expected = [plain.answer(prompt, **sampling) for prompt, sampling in requests]
    for limits in ({}, {"kv_cache_tokens": 176, "step_tokens": 23}):
        if limits:
            overlap(replica, **limits)
            replica.engine.set_adapters([adapter.id], {})
        answers = [replica.submit(prompt, **sampling) for prompt, sampling in requests]
        replica.finish()
        assert answers == expected
        assert min(sum(each.accepted for each in answers), sum(each.rejected for each in answers)) > 10
    assert replica.report.load.preemptions


def test_an_answer_to_an_image_keeps_its_bits(tmp_path):
    model = Head("qwen3_5_text").add_to(towers.write_model(tmp_path, "qwen3_5"))
    plain, replica = (towers.SeeingReplica(model, speculate=each) for each in ("off", "mtp"))
    prompt, sampling = plain.prompt(5, towers.picture(50, 40), 3), SAMPLINGS[1] | {"max_tokens": 20}
    assert (answer := replica.answer(prompt, **sampling)) == plain.answer(prompt, **sampling)
    assert answer.accepted


def test_a_head_that_has_learnt_its_models_text_is_accepted(tmp_path):
    family, text = "qwen3_5_text", torch.tensor([Random(0).sample(range(301), 11) * 4])
    changes = {"num_hidden_layers": 1, "layer_types": ["full_attention"]}
    head, model = Head(family), AutoModelForCausalLM.from_config(tiny_config(family, **changes))
    optimizer = torch.optim.Adam([*model.parameters(), *head.parameters()], 3e-3)
    for _ in range(25):
        states, loss = model.model(text[:, :-4]).last_hidden_state, 0
        for depth in range(1, 4):
            loss += torch.nn.functional.cross_entropy(model.lm_head(states[0]), following := text[0, depth : depth - 4])
            states = head(model.model.embed_tokens(following[None]), states)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    model.save_pretrained(tmp_path)
    answer = LocalReplica(head.add_to(tmp_path), speculate="mtp").answer(
        text[0, :4].tolist(), temperature=0, max_tokens=36
    )
    assert answer.tokens == text[0, 4:40].tolist()
    assert answer.accepted >= 24


@pytest.mark.parametrize("family", ["qwen3_5_text", "nemotron_h"])
def test_a_save_has_the_head_if_that_was_held_and_opens_either_way(written, tmp_path, family):
    plain, whole = (Shards(written(family)[0], quantize="int8", tp=2, speculate=each) for each in ("auto", "mtp"))
    assert Shards(whole.save(tmp_path / "whole"), tp=3, speculate="mtp").checksum == whole.checksum != plain.checksum
    assert Shards(tmp_path / "whole").checksum == plain.checksum
    with pytest.raises(SetupError, match="was saved without one"):
        resolve(plain.save(tmp_path / "plain"), speculate="mtp")


def test_a_missing_head_is_refused_at_the_start_and_only_warned_of_after_a_change(written, model, tmp_path, caplog):
    whole, bare = written("glm4_moe")[0], write_model(tmp_path / "bare", family="glm4_moe")
    for source, reason in ((model, "this llama model has none"), (bare, "bare has none")):
        with pytest.raises(SetupError, match=f"--speculate mtp needs a head .*{reason}"):
            make_spec(source, speculate="mtp")
    served = resolve(whole, speculate="mtp")
    changed = resolve_model(ModelSettings(model=str(bare), speculate="mtp"), replaced=served)
    assert served.weights.architecture.mtp_layers and not changed.weights.architecture.mtp_layers
    assert "bare has none" in caplog.text and "Only seen text gives drafts" in caplog.text


def test_a_damaged_head_is_named_and_matters_only_if_it_is_used(written, tmp_path):
    source = written("qwen3_5_text")[0]
    tensors = load_file(source / "model.safetensors") | {"mtp.layers.0.mlp.up_proj.weight": torch.ones(2, 2)}
    model = with_tensors(source, tmp_path / "model", tensors)
    assert Shards(model).checksum == Shards(source).checksum
    with pytest.raises(SetupError, match=r"mtp\.layers\.0\.mlp\.up_proj\.weight has the shape \[2, 2\]"):
        Shards(model, speculate="mtp")


@pytest.mark.parametrize(("family", "tp"), [("qwen3_5_moe_text", 1), ("deepseek_v32", 3)])
def test_the_sizes_that_are_planned_count_the_head_and_the_hidden_states(written, family, tp):
    plain, whole = (LocalReplica(written(family)[0], tp=tp, speculate=each) for each in ("off", "mtp"))
    for runner in whole.runners:
        weights, blocks = whole.spec.weights, whole.spec.blocks
        planned = 1024 * weights.rank_page_bytes(runner.rank) + blocks.states * weights.rank_state_bytes(runner.rank)
        assert runner.kv_bytes == planned
    grown = whole.spec.weights.estimated_bytes / plain.spec.weights.estimated_bytes
    assert whole.weight_bytes / plain.weight_bytes == pytest.approx(grown, rel=0.05)
