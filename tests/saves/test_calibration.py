"""--calibrate, from the planner and from `convert`, and its cache."""

import json
import os
import shutil
import threading
from concurrent.futures import CancelledError
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner
from msgspec.structs import replace
from safetensors.torch import load_file, save_file

import towers
from replicas import LocalReplica
from saving import Shards, contents, flip, load_rank, resolve, write_byte_tokenizer
from shardline import LLM
from shardline.commands.convert import convert
from shardline_cluster.control.startup import first_plan, pin_model
from shardline_cluster.model.calibration_text import read_calibration_text
from shardline_cluster.sizing.nodes import Node
from shardline_cluster.state import ReplicaLimits
from shardline_core.admin.commands import LoadModel
from shardline_core.errors import SetupError
from shardline_core.settings import ServeSettings
from shardline_core.storage.stores import STOP
from shardline_core.tokenizer.tokenizer import Tokenizer
from shardline_workers.checkpoints.saves.local_weights import checksum
from shardline_workers.checkpoints.saves.target import combine_checksums
from tiny import write_model

TEXT = Path(json.decoder.__file__).read_text()
SCORED = [ord(letter) - 33 for letter in TEXT[-900:] if "!" <= letter <= "~"][:200]


def write(folder, **config):
    return write_byte_tokenizer(write_model(folder, vocab_size=256, **config))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    (file := tmp_path_factory.mktemp("text") / "text.txt").write_text(TEXT[:-900])
    return file


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache" / "shardline" / "calibrated"


def start(model, calibrate="off", quantize="int4-32", **flags):
    own = {"device": "cpu", "kv_cache_tokens": 256, "quantize": quantize, "calibrate": str(calibrate)}
    settings = ServeSettings(model=str(model), **own | flags)
    return first_plan(settings, ReplicaLimits(1, 1), pin_model(settings), [Node(2, 8 << 30, ())])


def weights_of(plan):
    return plan.desired.spec.weights


def values(plan):
    weights = weights_of(plan)
    return combine_checksums(checksum(*load_rank(weights, rank)) for rank in range(weights.tp))


def error(plan, model):
    """Of the weights alone, since the reference does not round activations."""
    ours, exact = (
        LocalReplica(None, replace(plan.desired.spec, backend="reference")).score(SCORED),
        LocalReplica(model).score(SCORED),
    )
    return (torch.tensor(ours) - torch.tensor(exact)).abs().mean()


@pytest.mark.parametrize("family", ["nemotron_h", "deepseek_v3", "gemma4_text"])
def test_each_kind_of_layer_has_less_error_in_the_same_bytes(tmp_path, text, family):
    model = write(tmp_path / "model", family=family, initializer_range=0.04)
    (_, plain), (_, calibrated) = start(model), start(model, text)
    assert error(calibrated, model) < 0.85 * error(plain, model)
    assert (
        LocalReplica(None, calibrated.desired.spec).weight_bytes == LocalReplica(None, plain.desired.spec).weight_bytes
    )
    assert weights_of(calibrated).estimated_bytes == pytest.approx(weights_of(plain).estimated_bytes, abs=2)


def test_an_expert_that_no_token_chooses_is_calibrated_too(tmp_path, text):
    model = write(tmp_path / "model", family="glm4_moe")
    tensors = load_file(file := model / "model.safetensors")
    tensors["model.layers.1.mlp.gate.e_score_correction_bias"][4] = -100
    save_file(tensors, file)
    layers, backend = load_rank(weights_of(start(model, text)[1]))
    [linear] = [each for each in layers.linears if each.name == "model.layers.1.mlp.experts.4.down_proj"]
    held, original = backend.unpack(linear.matrix)[0], tensors[f"{linear.name}.weight"]
    assert held.levels and (held.dequantize() - original).norm() < 0.12 * original.norm()


def test_a_vision_model_keeps_its_tower_and_auto_its_wider_matrices(tmp_path):
    model = write_byte_tokenizer(towers.write_model(tmp_path / "model", "qwen3_5"))
    (layers, backend), (plain, _) = load_rank(weights_of(start(model, "auto", "auto")[1])), Shards(model).ranks[0]
    assert plain.tower and all(torch.equal(layers.tower[name], tensor) for name, tensor in plain.tower.items())
    held = [backend.unpack(linear.matrix)[0] for linear in layers.linears if not linear.precise]
    assert any(weight.bits == 8 for weight in held) and all(weight.bits == 8 or weight.levels for weight in held)


def test_the_values_are_the_same_at_every_tp_size_even_with_no_cache_in_common(model, tmp_path):
    scheme = "int4-128"
    plans = [start(model, "auto", scheme, tp=tp, calibration_cache=str(tmp_path / str(tp)))[1] for tp in (1, 3)]
    assert values(plans[0]) == values(plans[1]) != values(start(model, quantize=scheme)[1])
    assert weights_of(plans[0]).scheme.describe() == f"{scheme}, calibrated"


def test_it_is_paid_once_by_serve_llm_and_convert(model, text, cache, tmp_path):
    _, plan = start(model, text)
    before = contents(entry := next(cache.iterdir()))
    assert start(model, text)[1].desired.spec.version == plan.desired.spec.version
    with LLM(model, quantize="int4-32", calibrate=text, tp=2) as llm:
        [result] = llm.generate([SCORED], max_tokens=0, prompt_logprobs=0)
    flags = ["--quantize", "int4-32", "--calibrate", str(text), "--tp", "2"]
    assert "int4-32, calibrated" in CliRunner().invoke(convert, [str(model), str(tmp_path / "save"), *flags]).output
    assert list(cache.iterdir()) == [entry] and contents(entry) == before
    assert Shards(tmp_path / "save").checksum == values(plan)
    assert result.prompt_logprobs[1:] == LocalReplica(tmp_path / "save", tp=2).score(SCORED)
    with pytest.raises(SetupError, match="already quantized to int4-32, calibrated, so it cannot be calibrated"):
        start(tmp_path / "save", "auto")


def test_other_text_or_weights_are_calibrated_anew_and_the_cache_keeps_to_its_limit(model, text, cache, tmp_path):
    def entry(model, text, **flags):
        return Path(weights_of(start(model, text, **flags)[1]).source.location.base)

    (other := tmp_path / "other.txt").write_text(TEXT[:2000])
    first, second = entry(model, text), entry(model, other)
    (cache / "notes").write_text("not an entry")
    os.utime(first, (1, 1)), os.utime(second, (2, 2))
    limit = {"calibration_cache_gb": 2.5 * sum(map(len, contents(first).values())) / 1e9}
    assert entry(model, text, **limit) == first  # which makes it the most recently used
    third = entry(write(tmp_path / "model", initializer_range=0.1), text, **limit)
    assert set(cache.iterdir()) == {first, third, cache / "notes"}


def test_a_damaged_entry_is_made_again(model, text, cache):
    expected = values(start(model, text)[1])
    flip(next(cache.glob("*/*.safetensors")), -100)
    assert values(start(model, text)[1]) == expected
    assert len(list(cache.glob("*/*.safetensors"))) == 1


def test_the_cache_may_be_on_s3_and_is_encrypted_if_the_source_is(model, text, s3, key, tmp_path):
    save = Shards(model).save(tmp_path / "save", key_file=key)
    _, plan = start(save, text, key_file=str(key), calibration_cache=f"{s3.uri}/calibrated")
    assert values(plan) == values(start(model, text)[1])
    with pytest.raises(SetupError, match="is encrypted"):
        resolve(weights_of(plan).source.location.base)


def test_a_running_server_keeps_its_choice_and_can_leave_it(model, text, tmp_path):
    planner, plain = start(model, admin_paths=f"{text.parent},{tmp_path / 'other'}")
    stages = []
    plan = planner.quantize(plain, "int4-32", str(text), lambda *report: stages.append(report))
    assert weights_of(plan).source.describe() == weights_of(plain).source.describe()
    assert "calibrating" in {stage for stage, _, _ in stages}
    loaded = planner.load(plan, LoadModel(source=str(write(tmp_path / "other", num_hidden_layers=1))))
    assert weights_of(loaded).scheme.calibrated and len(weights_of(loaded).architecture.layer_specs) == 1
    assert planner.quantize(plan, "int4-32").desired.spec.version == plain.desired.spec.version
    with pytest.raises(SetupError, match="outside --admin-paths"):
        planner.quantize(plain, "int4-32", json.decoder.__file__)


def test_a_cancel_stops_the_work_and_leaves_nothing(model, cache):
    (planner, plan), token = start(model), STOP.set(stop := threading.Event())
    with pytest.raises(CancelledError):
        planner.quantize(plan, "int4-32", "auto", lambda *_: stop.set())
    STOP.reset(token)
    for thread in (each for each in threading.enumerate() if each.name.startswith(("storage", "calibration"))):
        thread.join()
    assert not list(cache.glob("*"))


def test_a_weight_that_is_not_finite_is_named(model, text, cache, tmp_path):
    tensors = load_file(file := shutil.copytree(model, tmp_path / "model") / "model.safetensors")
    tensors["model.layers.1.mlp.down_proj.weight"][3, 3] = torch.inf
    save_file(tensors, file)
    with pytest.raises(SetupError, match=r"model\.layers\.1\.mlp\.down_proj or its input holds infinity"):
        start(file.parent, text)
    assert not list(cache.glob("*"))


def test_jsonl_takes_text_prompts_and_chats(model, tmp_path):
    parts = [{"type": "image_url"}, {"type": "text", "text": "d"}]
    chat = [{"role": "user", "content": parts}, {"role": "assistant", "content": "e"}]
    records = ["a", {"text": "b\u2028b"}, {"prompt": "c", "completion": "c"}, {"messages": chat}, {"text": " "}]
    (file := tmp_path / "a.JSONL").write_text(
        "\r\n\n".join(json.dumps(r, ensure_ascii=False) for r in records), "utf-16"
    )
    tokenizer = Tokenizer.load(model, ())
    found = read_calibration_text(str(file), resolve(model, quantize="auto")).sequences(tokenizer, 99, 99)
    assert sorted(found) == sorted(tokenizer.encode(each, False) for each in ("a", "b\u2028b", "cc", "de"))


@pytest.mark.parametrize(
    ("name", "data", "scheme", "message"),
    [
        ("a.txt", b"text", "none", "is for four-bit weights, and the scheme is none"),
        ("a.txt", b"text", "int8", "is for four-bit weights, and the scheme is int8"),
        ("a.txt", None, "auto", "takes auto, or a text or JSONL file. .*a.txt is missing"),
        ("a.txt", b" \n", "auto", "has no text"),
        ("a.txt", b"\x89PNG\r\n", "auto", "is not UTF-8 text"),
        ("a.jsonl", b'"a"\n{"text": 1}', "auto", "line 2: it must be"),
        ("a.jsonl", b'{"messages": ["a"]}', "auto", "line 1: it must be"),
        ("a.jsonl", b'"\\ud800"', "auto", "line 1: it must be"),
        ("a.jsonl", b"[" * 100000, "auto", "line 1: it must be"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_what_cannot_be_calibrated_is_refused_before_anything_starts(model, tmp_path, name, data, scheme, message):
    if data is not None:
        (tmp_path / name).write_bytes(data)
    with pytest.raises(SetupError, match=message):
        pin_model(ServeSettings(model=str(model), quantize=scheme, calibrate=str(tmp_path / name)))
