"""LoRA adapters in a replica, against PEFT."""

import json
import shutil
from functools import cache

import pytest
import torch
from click.testing import CliRunner
from msgspec.structs import replace
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer as Words
from tokenizers.models import WordLevel
from transformers import PreTrainedTokenizerFast

from adapters import PeftOracle, pin, write_adapter
from replicas import LocalReplica, make_spec
from shardline.commands.convert import convert
from shardline_cluster.model.adapters import AdapterFitter
from shardline_cluster.model.resolve import resolve_model
from shardline_core.errors import SetupError
from shardline_core.settings import ModelSettings
from shardline_core.storage.keys import write_new_key
from shardline_core.tokenizer.conversation import Conversation, Message
from shardline_core.tokenizer.tokenizer import Tokenizer
from shardline_kernels.backends import available_backends
from tiny import Oracle, write_model

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # PEFT's advice

PROMPT = [(7 * i * i + 3) % 280 for i in range(50)]
ASKED = {"max_tokens": 8, "score_prompt": True, "logprobs": 2, "seed": 3}
EMBEDDINGS = ["embed_tokens", "lm_head"]
QUERY = "base_model.model.model.layers.0.self_attn.q_proj"
KINDS = {
    "patterns": {"use_rslora": True, "rank_pattern": {"k_proj": 2}, "alpha_pattern": {r"layers\.1\..*up_proj": 30}},
    "some layers": {"target_modules": ["v_proj", "down_proj"], "layers_to_transform": [1], "r": 70},
    "embeddings": {"target_modules": ["o_proj", *EMBEDDINGS]},
    "grown embeddings": {"target_modules": ["o_proj", *EMBEDDINGS], "vocab_size": 340},
    "grown": {"vocab_size": 303},
    "shrunk": {"vocab_size": 283},
    "saved modules": {"modules_to_save": EMBEDDINGS, "vocab_size": 310},
    "saved table": {"modules_to_save": ["embed_tokens"]},
    "saved and tied": {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    "trained tokens": {"trainable_token_indices": [3, 10, 279]},
    "added trained tokens": {"trainable_token_indices": {"embed_tokens": [301, 302, 31]}, "vocab_size": 304},
}


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    return cache(lambda family="llama", **config: write_model(tmp_path_factory.mktemp("m"), family=family, **config))


@pytest.fixture(scope="module")
def replicas():
    return cache(LocalReplica)


@pytest.fixture(scope="module")
def two(written, tmp_path_factory):
    """Their ranks, matrices and vocabularies differ."""
    first = write_adapter(tmp_path_factory.mktemp("a"), written())
    second = write_adapter(
        tmp_path_factory.mktemp("b"), written(), 2, 310, r=17, target_modules=["q_proj", *EMBEDDINGS]
    )
    return first, second


def assert_matches(answer, oracle, prompt=PROMPT):
    ours = [entry.chosen for entry in answer.prompt_logprobs + answer.logprobs]
    assert ours == pytest.approx(oracle.logprobs(prompt + answer.tokens), abs=2e-4)


def edited(source, folder, tensors=None, **config):
    shutil.copytree(source, folder, dirs_exist_ok=True)
    (folder / "adapter_config.json").write_text(
        json.dumps(json.loads((source / "adapter_config.json").read_text()) | config)
    )
    stored = load_file(source / "adapter_model.safetensors") | (tensors or {})
    save_file({name: each for name, each in stored.items() if each is not None}, folder / "adapter_model.safetensors")
    return folder


@pytest.mark.parametrize(("backend", "tp"), [(each, 2) for each in available_backends()] + [("auto", 1), ("auto", 8)])
def test_the_model_and_two_adapters_in_one_batch_each_match(written, two, backend, tp):
    replica, adapters = LocalReplica(written(), tp=tp, backend=backend), [pin(each, written()) for each in two]
    replica.hold(*adapters)
    answers = [replica.submit(PROMPT, adapter=adapter, **ASKED) for adapter in (None, *adapters)]
    replica.step(), replica.step()
    assert replica.report.load.running == 3
    replica.finish()
    oracles = [Oracle(written()), PeftOracle(written(), two[0]), PeftOracle(written(), two[1], 310)]
    for answer, oracle in zip(answers, oracles, strict=True):
        assert_matches(answer, oracle)


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_adapter_matches(written, replicas, tmp_path, kind, tied):
    model, size = written(tie_word_embeddings=tied), KINDS[kind].get("vocab_size")
    adapter = pin(write_adapter(tmp_path, model, **KINDS[kind]), model)
    prompt, oracle = [*PROMPT, *range(279, size or 301)], PeftOracle(model, tmp_path, size)
    assert adapter.vocab_size == (size or 301)
    for tp in (1, 3):
        replicas(model, tp=tp).hold(adapter)
        assert_matches(replicas(model, tp=tp).answer(prompt, adapter=adapter, **ASKED), oracle, prompt)


@pytest.mark.parametrize(
    ("family", "modules"),
    [
        ("phi3", "all-linear"),
        ("granite", ["q_proj", "down_proj", *EMBEDDINGS]),
        ("granitemoe", ["k_proj", "o_proj"]),
        ("smollm3", "all-linear"),
        ("olmo2", "all-linear"),
    ],
)
def test_adapters_match_in_other_families(written, tmp_path, family, modules):
    adapter = pin(write_adapter(tmp_path, written(family), target_modules=modules), written(family))
    replica = LocalReplica(None, replace(make_spec(written(family), tp=2), adapters=(adapter,)))
    assert_matches(replica.answer(PROMPT, adapter=adapter, **ASKED), PeftOracle(written(family), tmp_path))


def test_tokens_may_be_added_as_for_vllm(written, replicas, tmp_path):
    whole = write_adapter(tmp_path / "whole", written(), vocab_size=305)
    stored = load_file(whole / "adapter_model.safetensors")
    table, head = "base_model.model.model.embed_tokens.weight", "base_model.model.lm_head.weight"
    folder = edited(whole, tmp_path / "vllm", {table: None, head: None})
    added = {"input_embeddings": stored[table][301:], "output_embeddings": stored[head][301:]}
    save_file(added, folder / "new_embeddings.safetensors")
    replica, adapters = replicas(written(), tp=3), (pin(whole, written()), pin(folder, written()))
    replica.hold(*adapters)
    first, second = (replica.answer([*PROMPT, 304, 301], adapter=adapter, **ASKED) for adapter in adapters)
    assert first == second
    assert_matches(second, PeftOracle(written(), whole, 305), [*PROMPT, 304, 301])
    assert replica.runners[2].layers.vocabulary.heads[1].first == 301 - 224, "the model's own rows are not held twice"


@pytest.mark.parametrize("quantize", ["none", "int4-32"])
def test_adapters_that_come_and_go_change_no_other_answer(written, two, quantize):
    first, second = (pin(each, written()) for each in two)
    alone, asked = LocalReplica(written(), quantize=quantize), ASKED | {"max_tokens": 30, "top_p": 0.99}
    expected = [alone.answer(PROMPT, **asked)]
    alone.hold(first)
    expected.append(alone.answer(PROMPT, adapter=first, **asked))
    assert expected[0] != expected[1]

    replica = LocalReplica(written(), quantize=quantize, threads=3, step_tokens=23)
    bare = replica.runners[0].weight_bytes
    replica.hold(first)
    answers = [replica.submit(PROMPT, **asked), replica.submit(PROMPT, adapter=first, **asked)]
    for held in [(second, first), (first,), (first, second)] * 3:
        replica.hold(*held)
        dropped = replica.submit(PROMPT[:9], adapter=second, max_tokens=99)
        replica.step(), replica.step()
    replica.hold(first)
    replica.finish()
    assert answers == expected
    assert dropped.error == "its adapter is not loaded"
    replica.hold()
    assert replica.runners[0].weight_bytes == bare


def test_an_adapter_does_over_a_quantized_model_what_it_does_over_floats(written, two):
    replica, adapter = LocalReplica(written(), quantize="int8", tp=2), pin(two[1], written())
    replica.hold(adapter)
    ours = torch.tensor([each.chosen for each in replica.answer(PROMPT, adapter=adapter, **ASKED).prompt_logprobs])
    peft, base = (each.logprobs(PROMPT) for each in (PeftOracle(written(), two[1], 310), Oracle(written())))
    assert (ours - torch.tensor(peft)).abs().mean() < 0.1 * (ours - torch.tensor(base)).abs().mean()


def test_the_cache_goes_by_an_adapters_content(written, two, tmp_path):
    replica, first = LocalReplica(written()), pin(two[0], written())
    copy = pin(shutil.copytree(two[0], tmp_path / "copy"), written())
    rescaled = pin(edited(two[0], tmp_path / "copy", lora_alpha=3), written())
    replica.hold(first, rescaled)
    cached = [
        replica.answer(PROMPT, adapter=each, max_tokens=1).cached_tokens for each in (None, first, rescaled, copy)
    ]
    assert cached == [0, 0, 0, 48]


def test_a_replica_starts_without_an_adapter_whose_source_has_changed(written, two, tmp_path):
    gone, kept = pin(shutil.copytree(two[1], tmp_path / "b"), written()), pin(two[0], written())
    edited(two[1], tmp_path / "b", lora_alpha=1)
    replica = LocalReplica(None, replace(make_spec(written(), tp=2), adapters=(gone, kept)))
    replica.engine.set_adapters([gone.id, kept.id], replica.runners[1].adapters.unusable)
    assert "adapter_config.json has changed since" in replica.answer(PROMPT, adapter=gone, max_tokens=1).error
    assert_matches(replica.answer(PROMPT, adapter=kept, **ASKED), PeftOracle(written(), two[0]))


@pytest.mark.parametrize(
    ("tensors", "config", "message"),
    [
        ({}, {"use_dora": True}, "use_dora is True, which is not supported"),
        ({}, {"use_something_new": 1}, "use_something_new"),
        ({}, {"bias": "all"}, "bias is 'all'"),
        ({}, {"init_lora_weights": "pissa_niter_4"}, "init_lora_weights"),
        ({}, {"alora_invocation_tokens": [1]}, "alora_invocation_tokens"),
        ({}, {"target_parameters": ["mlp.experts.down_proj"]}, "target_parameters"),
        ({}, {"peft_type": "IA3"}, "only LORA"),
        ({}, {"task_type": "SEQ_CLS"}, "only CAUSAL_LM"),
        ({}, {"r": 0}, r"\$.r"),
        ({}, {"r": 6}, "has the ranks 5 and 5, and the config says 6"),
        ({}, {"rank_pattern": {"(": 1}}, "not a valid LoRA config"),
        ({}, {"lora_alpha": 1e30}, "overflow"),
        ({}, {"lora_alpha": float("nan")}, "overflow"),
        ({f"{QUERY}.lora_B.weight": None}, {}, "only one of lora_A and lora_B"),
        ({f"{QUERY}.lora_B.weight": torch.ones(9, 5)}, {}, r"shape \[9, 72\], and the model's is \[144, 72\]"),
        ({f"{QUERY}.lora_B.weight": torch.full((144, 5), torch.nan)}, {}, "not finite"),
        ({f"{QUERY}.lora_magnitude_vector": torch.ones(144)}, {}, "lora_magnitude_vector is not one of LoRA's"),
        ({f"{QUERY}.weight": torch.ones(144, 72)}, {}, "only embeddings may be replaced"),
        ({"model.norm.weight": torch.ones(72)}, {}, "only embeddings may be replaced"),
        ({"x.lora_A.weight": torch.ones(5, 2), "x.lora_B.weight": torch.ones(2, 5)}, {}, "the model has no matrix x"),
        ({"model.embed_tokens.weight": torch.ones(305, 72)}, {}, "305 tokens and its output head 301"),
    ],
    ids=lambda value: "" if isinstance(value, dict) else value,
)
def test_what_would_be_ignored_is_refused(written, two, tmp_path, tensors, config, message):
    with pytest.raises(SetupError, match=message):
        pin(edited(two[0], tmp_path, tensors, **config), written())


def test_broken_folders_are_refused(written, two, tmp_path):
    weights = edited(two[0], tmp_path) / "adapter_model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-1])
    with pytest.raises(SetupError, match="not a whole safetensors file"):
        pin(tmp_path, written())
    torch.save({}, weights.rename(tmp_path / "adapter_model.bin"))
    for source in (tmp_path, tmp_path / "adapter_model.bin"):
        with pytest.raises(SetupError, match="pickled"):
            pin(source, written())
    with pytest.raises(SetupError, match="not a PEFT adapter"):
        pin(written(), written())


def test_a_config_may_be_saved_as_windows_saves_it(written, two, tmp_path):
    config = edited(two[1], tmp_path) / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()), indent=2), "utf-8-sig", newline="\r\n")
    assert pin(config, written()).vocab_size == 310


def test_convert_writes_adapters_that_serve_and_that_peft_reads(written, replicas, two, tmp_path):
    def run(source, target, *flags):
        CliRunner().invoke(convert, list(map(str, [source, tmp_path / target, *flags])), catch_exceptions=False)
        return tmp_path / target

    write_new_key(key := tmp_path / "key")
    sealed = run(two[1], "sealed", "--format", "tensorizer", "--key-file", key)
    assert {path.name for path in sealed.iterdir()} == {"adapter_config.json", "adapter_model.tensors"}
    with pytest.raises(SetupError, match="encrypted"):
        pin(sealed, written())
    with pytest.raises(SetupError, match="not empty"):
        run(two[1], "sealed")
    replica, adapter = replicas(written(), tp=3), pin(sealed, written(), str(key))
    replica.hold(adapter)
    opened = run(sealed, "opened", "--source-key-file", key)
    assert_matches(replica.answer(PROMPT, adapter=adapter, **ASKED), PeftOracle(written(), opened, 310))
    assert_matches(replica.answer(PROMPT, adapter=adapter, **ASKED), PeftOracle(written(), two[1], 310))


def test_an_adapters_tokenizer_takes_what_it_lacks_from_the_model(written, two, tmp_path):
    model = shutil.copytree(written(), tmp_path / "model")
    words, said = Words(WordLevel({chr(97 + token): token for token in range(301)}, "a")), "{{ messages[0].content }}"
    PreTrainedTokenizerFast(tokenizer_object=words, chat_template="the model's" + said).save_pretrained(model)
    resolved, folder = resolve_model(ModelSettings(model=str(model))), shutil.copytree(two[1], tmp_path / "adapter")
    base = AdapterFitter(resolved, Tokenizer.load(model, ()), Tokenizer.load)

    def tokenizer(**files):
        for name, content in files.items():
            (folder / f"{name}.json").write_text(json.dumps(content))
        return base.add(str(folder), None, None, ()).tokenizer

    def seen(tokenizer):
        return tokenizer.encode("<x>", False), tokenizer.render(Conversation((Message("user", ""),)))

    assert tokenizer() is base.tokenizer
    with pytest.raises(SetupError, match="gives '<x>' the id 305, and in the tokenizer it has 301"):
        tokenizer(added_tokens={"<x>": 305})
    assert seen(tokenizer(added_tokens={"<x>": 301})) == ([301], "the model's")
    words.add_tokens(["<w>", "<x>"])
    assert seen(tokenizer(added_tokens={}, tokenizer=json.loads(words.to_str()))) == ([302], "the model's")
    assert (
        seen(tokenizer(tokenizer_config={"tokenizer_class": "TokenizersBackend", "chat_template": "its own" + said}))[1]
        == "its own"
    )
