"""What transformers loads is loaded as the same model, and what /admin names stays within --admin-paths."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from adapters import write_adapter
from saving import Shards, resolve, write_byte_tokenizer
from shardline_cluster.control.planner import Planner
from shardline_cluster.control.startup import pin_model
from shardline_cluster.model.conversion import convert_adapter
from shardline_cluster.sizing.nodes import Node
from shardline_cluster.state import ReplicaLimits
from shardline_core.admin.commands import AddAdapter, LoadModel, Save
from shardline_core.errors import SetupError
from shardline_core.settings import ModelSettings, ServeSettings
from shardline_core.storage.keys import write_new_key
from shardline_workers.checkpoints.saves.target import begin_save
from shardline_workers.checkpoints.sources.side_files import TOOL_TEMPLATE
from shardline_workers.lora import files as adapter_files
from stores import http_server
from tiny import write_model

INDEX = "model.safetensors.index.json"


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "model")


@pytest.fixture(scope="module")
def checksum(original):
    return Shards(original).checksum


@pytest.fixture(scope="module")
def chatty(tmp_path_factory):
    """A model with a small tokenizer that loads."""
    return write_byte_tokenizer(write_model(tmp_path_factory.mktemp("chatty"), vocab_size=256))


def start(model, **flags):
    settings = ServeSettings(model=str(model), device="cpu", kv_cache_tokens=256, **flags)
    planner, pinned = Planner(settings, ReplicaLimits(1, 1), [Node(2, 8 << 30, ())]), pin_model(settings)
    return planner, planner.first(pinned.model, pinned.tokenizer)


def edit_config(folder, **changes):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))


def test_one_file_wins_over_an_old_index_unless_that_is_named(folder, checksum, tmp_path):
    old = {name: tensor * 2 for name, tensor in load_file(folder / "model.safetensors").items()}
    save_file(old, shard := folder / "model-00001-of-00001.safetensors")
    (folder / INDEX).write_text(json.dumps({"weight_map": dict.fromkeys(old, shard.name)}))
    with http_server(folder) as web:
        assert Shards(folder).checksum == Shards(web.url).checksum == checksum
    assert Shards(folder / INDEX).checksum == Shards(shard).checksum != checksum
    edit_config(folder, transformers_weights=INDEX)
    assert Shards(folder).checksum == Shards(shard).checksum
    edit_config(folder, transformers_weights="../other.safetensors")
    with pytest.raises(SetupError, match="transformers_weights"):
        resolve(folder)
    edit_config(folder, transformers_weights=None)
    shard.unlink()
    assert Shards(folder).checksum == checksum


@pytest.mark.parametrize(
    "rename",
    [
        lambda name: name,
        lambda name: f"_orig_mod.{name}",
        lambda name: f"pretrained_model.{name}",
        lambda name: name.replace(".mlp.", "._checkpoint_wrapped_module.mlp."),
        lambda name: name.removeprefix("model."),
    ],
)
def test_a_trainers_wrappers_and_heads_are_passed_over(folder, checksum, rename):
    tensors = {rename(name): each.clone() for name, each in load_file(folder / "model.safetensors").items()}
    save_file(tensors | {"v_head.summary.weight": torch.ones(1, 8)}, folder / "model.safetensors")
    assert Shards(folder).checksum == checksum


def test_what_is_not_a_models_weights_is_named_for_what_it_is(folder, tmp_path):
    save_file({"base_model.model.q_proj.lora_A.default.weight": torch.ones(1, 8)}, folder / "model.safetensors")
    with pytest.raises(SetupError, match="adapter that was not merged"):
        Shards(folder)
    (folder / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n")
    with pytest.raises(SetupError, match="Git LFS pointer"):
        Shards(folder)
    (folder / "1_Pooling").mkdir()
    with pytest.raises(SetupError, match="embedding model"):
        resolve(folder)
    for step in (500, 1000):
        (tmp_path / f"checkpoint-{step}").mkdir()
    with pytest.raises(SetupError, match=r"trainer's checkpoints, such as .*checkpoint-1000"):
        resolve(tmp_path)


def test_a_tool_template_comes_over_http_and_through_a_save(folder, key, tmp_path):
    (folder / TOOL_TEMPLATE).parent.mkdir()
    (folder / TOOL_TEMPLATE).write_text("tools")
    with http_server(folder) as web:
        save = Shards(web.url).save(tmp_path / "save", key_file=key)
    model = resolve(save, key_file=key)
    assert (model.tokenizer_folder / TOOL_TEMPLATE).read_text() == "tools"


def test_what_a_killed_save_left_does_not_block_the_next(int4, original, tmp_path, monkeypatch):
    int4.write(begin_save(str(tmp_path / "save"), "safetensors", None, False))
    assert len(list(int4.save(tmp_path / "save").iterdir())) == int4.saved.files

    settings = ModelSettings(model=str(write_adapter(tmp_path / "lora", original)))
    (target := tmp_path / "converted").mkdir()
    for name in (adapter_files.UNFINISHED, "adapter_model.tensors"):
        (target / name).touch()
    convert_adapter(settings, str(target), "safetensors", None, False)
    assert sorted(file.name for file in target.iterdir()) == ["adapter_config.json", "adapter_model.safetensors"]


@pytest.mark.parametrize("asked", ["none", "int4-32"])
def test_a_quantized_source_does_not_decide_the_scheme_of_later_loads(chatty, tmp_path, asked):
    save, (planner, plan) = Shards(chatty, quantize="int8").save(tmp_path), start(chatty)
    plan = planner.load(planner.quantize(plan, asked), LoadModel(source=str(save)))
    assert plan.model.weights.scheme.name == "int8"
    assert planner.load(plan, LoadModel(source=str(chatty))).model.weights.scheme.name == asked


def test_admin_paths_confine_every_name_however_it_is_spelled(chatty, tmp_path, monkeypatch):
    def load(source, **fields):
        return planner.load(plan, LoadModel(source=str(source), **{name: str(each) for name, each in fields.items()}))

    inside, outside = (shutil.copytree(chatty, tmp_path / name / "model") for name in ("in", "in-name-only"))
    write_new_key(key := outside / "key")
    (inside.parent / "link").symlink_to(outside)
    linked = {
        name: shutil.copytree(chatty, inside.with_name(name[:3])) for name in ("model.safetensors", "config.json")
    }
    for name, folder in linked.items():
        (folder / name).unlink(), (folder / name).symlink_to(outside / name)
    monkeypatch.chdir(inside)
    with http_server(tmp_path) as web:
        planner, plan = start(outside, admin_paths=f"{inside.parent}, {web.url}/in/,{web.url}/moved,hf://team")
        for source in (inside, ".", f"file://{inside}", f"{web.url}/in/model", f"{web.url}/moved/in/model"):
            load(source)
        urls = ["in-name-only/model", "in/../in-name-only/model", "in/%2e%2E/in-name-only", "moved/in-name-only/model"]
        paths = [outside, "../../in-name-only/model", "../link", f"file://{outside}", "/missing", *linked.values()]
        attempts = [
            *(lambda each=each: load(each) for each in [*paths, *(f"{web.url}/{url}" for url in urls), "other/model"]),
            *(lambda each=each: load(inside, **{each: outside}) for each in ("tokenizer", "model_config")),
            lambda: load(inside, key_file=key),
            lambda: planner.add_adapter(plan, AddAdapter(name="a", source=str(outside)), ""),
            lambda: planner.begin_save(plan, Save(target=str(inside.parent / "link/save"))),
            lambda: planner.begin_save(plan, Save(target=str(inside / "save"), key_file=str(key))),
        ]
        for attempt in attempts:
            with pytest.raises(SetupError, match="outside --admin-paths"):
                attempt()
        assert not any("in-name-only" in path for path, _, _ in web.sent)
    planner.quantize(plan, "int8")  # the first model may be anywhere


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "tokenizer_config.json", "chat_template.jinja"])
def test_a_load_refuses_a_side_file_that_is_cut_in_half(chatty, tmp_path, name):
    planner, plan = start(chatty)
    file = shutil.copytree(chatty, tmp_path / "cut") / name
    file.write_bytes(file.read_bytes()[: file.stat().st_size // 2])
    with http_server(file.parent) as web, pytest.raises(SetupError) as refusal:
        planner.load(plan, LoadModel(source=web.url))
    assert "shardline-tokenizer-" not in str(refusal.value)
