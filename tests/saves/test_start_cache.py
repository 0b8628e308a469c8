"""The start cache: a second start reuses what the first worked out, and nothing in it can change an answer."""

import errno
import json
import logging
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from saving import Shards, flip, resolve, write_byte_tokenizer
from shardline import LLM, SetupError
from shardline_cluster.control.startup import pin_model
from shardline_core import cache as module
from shardline_core.cache import StartCache
from shardline_core.settings import ServeSettings
from shardline_kernels.backends import available_backends, open_backend
from shardline_workers.checkpoints import host_memory
from shardline_workers.checkpoints.loader import load_weights
from shardline_workers.checkpoints.saves.local_weights import checksum
from shardline_workers.models.decoder import build_model
from shardline_workers.models.sharding import Shard
from tiny import write_model

ASKED = {"max_tokens": 4, "temperature": 0, "ignore_eos": True, "logprobs": 1}


def write(folder, **config):
    return write_byte_tokenizer(write_model(folder, vocab_size=256, **config))


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return write(tmp_path_factory.mktemp("model"))


@pytest.fixture
def model(original, tmp_path):
    return shutil.copytree(original, tmp_path / "model")


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "cache"


def entries(cache, kind=""):
    return sorted(cache.glob(f"{kind}*"))


def mapped(cache):
    return {line.split()[-1] for line in Path("/proc/self/maps").read_text().splitlines() if str(cache) in line}


def answer(model, cache, **settings):
    with LLM(model, start_cache=cache, threads=1, kv_cache_tokens=256, **settings) as llm:
        [result] = llm.generate(list(range(5, 25)), **ASKED)
    return result.token_ids, result.logprobs


def load(weights, cache, **options):
    layers, backend = build_model(Shard(weights.architecture)).layers, open_backend(available_backends()[0], 1, False)
    load_weights(weights, layers, backend, 1, lambda *_: None, StartCache(str(cache), 10**9, **options))
    return layers, backend


def edit(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"quantize": "int4-32", "tp": 3}),
        ("qwen2", {"quantize": "int8", "tp": 2}),
        ("mixtral", {"dtype": "bfloat16"}),
        ("deepseek_v3", {}),
    ],
)
def test_a_first_and_a_second_start_answer_as_one_with_no_cache(tmp_path, cache, family, settings):
    model = write(tmp_path / "model", family=family)
    expected = answer(model, cache, start_cache_gb=0, **settings)
    assert not cache.exists()
    assert answer(model, cache, **settings) == expected
    written = {path: path.stat().st_ino for path in entries(cache)}
    assert len(entries(cache, "weights")) == settings.get("tp", 1)
    assert answer(model, cache, **settings) == expected
    assert {path: path.stat().st_ino for path in entries(cache)} == written
    assert not any(path.stat().st_mode & 0o077 for path in (cache, *written))


def test_replicas_map_one_file_which_counts_as_used_memory_until_they_end(model, cache):
    weights, before = resolve(model).weights, sum(host_memory._mappings.values())
    replicas = load(weights, cache), load(weights, cache)
    [entry] = entries(cache)
    assert mapped(cache) == {str(entry)}
    assert sum(host_memory._mappings.values()) - before >= entry.stat().st_size
    entry.unlink()
    assert checksum(*replicas[0]) == checksum(*replicas[1]) == checksum(*Shards(model).ranks[0])
    del replicas
    host_memory.trim_heap()
    assert not mapped(cache)


def test_a_second_start_imports_no_transformers_and_plans_without_torch(model, cache):
    tokens, _ = answer(model, cache)
    program = f"""
import sys
from shardline_cluster.control import startup as s
settings = s.ServeSettings(model={str(model)!r}, start_cache={str(cache)!r})
s.first_plan(settings, s.ReplicaLimits(1, 1), s.pin_model(settings), [s.Node(1, 1 << 32, ())])
print("torch" in sys.modules)
from shardline import LLM
[result] = LLM(settings.model, start_cache=settings.start_cache, threads=1).generate(range(5, 25), **{ASKED})
print(not sys.modules.keys().isdisjoint(["transformers", "aiohttp"]), result.token_ids)
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == f"False\nFalse {tokens}\n"


@pytest.mark.parametrize("damage", ["start", "middle", "index", "end", "cut", "empty", "swap"])
def test_damaged_entries_are_made_again(model, cache, damage):
    expected = answer(model, cache)
    good = {path: path.read_bytes() for path in entries(cache)}
    for path, other in zip(good, [*good][1:] + [*good][:1], strict=True):
        data = good[path]
        path.unlink()
        path.write_bytes({"cut": data[: len(data) // 2], "empty": b"", "swap": good[other]}.get(damage, data))
        if (place := {"start": 0, "middle": len(data) // 2, "index": -30, "end": -1}.get(damage)) is not None:
            flip(path, place)
    assert answer(model, cache) == expected
    assert {path: path.read_bytes() for path in entries(cache)} == good


def test_weights_rewritten_with_their_old_size_and_time_are_read_again(model, cache):
    first, file = answer(model, cache), model / "model.safetensors"
    status, tensors = file.stat(), load_file(file)
    tensors["model.layers.0.mlp.down_proj.weight"][3, 3] += 5
    save_file(tensors, model / "new", {"format": "pt"})
    file.write_bytes((model / "new").read_bytes())
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert file.stat().st_size == status.st_size
    assert answer(model, cache) == answer(model, cache, start_cache_gb=0) != first


def test_a_tied_head_that_differs_from_its_table_is_kept(tmp_path, cache):
    file = (model := write(tmp_path / "model", tie_word_embeddings=True)) / "model.safetensors"
    tensors = load_file(file)
    save_file(tensors | {"lm_head.weight": torch.flip(tensors["model.embed_tokens.weight"], [0])}, file)
    assert answer(model, cache) == answer(model, cache) == answer(model, cache, start_cache_gb=0)


def test_other_settings_and_another_build_get_other_entries(model, cache, monkeypatch):
    variants = [{}, {"dtype": "bfloat16"}, {"quantize": "int8"}, {"hf_overrides": {"rms_norm_eps": 0.5}}]
    variants += [{"backend": name} for name in available_backends()[1:-1][:1]]
    for settings in variants:
        assert answer(model, cache, **settings) == answer(model, cache, start_cache_gb=0, **settings)
    assert len(entries(cache, "weights")) == len(variants)
    count = len(entries(cache))
    monkeypatch.setattr(module, "build_digest", lambda: b"the next release")
    answer(model, cache)
    assert len(entries(cache)) == count + 3


def test_a_changed_config_or_tokenizer_is_read_again_and_warnings_and_errors_repeat(model, cache, caplog):
    settings = ServeSettings(model=str(model), start_cache=str(cache))
    first = pin_model(settings)
    edit(model / "config.json", rms_norm_eps=0.25, novelty=1)
    (model / "chat_template.jinja").write_text("{% for m in messages %}<{{ m.content }}>{% endfor %}")
    with caplog.at_level(logging.WARNING, "shardline"):
        second, third = pin_model(settings), pin_model(settings)
    assert caplog.text.count("novelty") == 2
    assert second.model.weights.version == third.model.weights.version != first.model.weights.version
    assert third.model.weights.architecture.norm_eps == 0.25
    assert first.tokenizer._data != second.tokenizer._data == third.tokenizer._data
    (model / "tokenizer.json").write_text("{}")
    for _ in range(2):
        with pytest.raises(SetupError, match="Cannot load the tokenizer"):
            pin_model(settings)


def test_nothing_of_an_encrypted_checkpoint_is_kept(model, cache, tmp_path):
    (key := tmp_path / "key").write_text(os.urandom(32).hex())
    save = Shards(model).save(tmp_path / "save", key_file=key)
    assert answer(save, cache, key_file=key) == answer(model, cache, start_cache_gb=0)
    load(resolve(save, key_file=key).weights, cache)
    assert not entries(cache)


def test_a_save_that_is_damaged_after_it_was_cached_is_refused(model, cache, tmp_path):
    save = Shards(model).save(tmp_path / "save")
    answer(save, cache)
    assert entries(cache, "weights")
    flip(max(save.iterdir(), key=lambda file: file.stat().st_size), -1000)
    with pytest.raises(SetupError):
        answer(save, cache)


def test_the_least_recently_used_entries_go_and_other_files_stay(cache):
    small = StartCache(str(cache), 250)
    first, second, third, large = (small.entry("test", number) for number in range(4))
    (cache / "notes.txt").write_bytes(bytes(1000))
    for age, entry in enumerate((first, second)):
        entry.write(100, [bytes(100)])
        os.utime(entry.path, (age, age))
    first.open().close()
    third.write(100, [bytes(100)])
    large.write(251, [bytes(251)])
    assert set(entries(cache)) == {first.path, third.path, cache / "notes.txt"}


def test_a_disk_that_fills_leaves_no_partial_entry(cache):
    def parts():
        yield b"half"
        raise OSError(errno.ENOSPC, "No space left on device")

    StartCache(str(cache), 100).entry("test").write(8, parts())
    assert not entries(cache)


@pytest.mark.parametrize("fault", ["full", "shared", "file"])
def test_a_folder_that_cannot_be_used_is_left_alone(model, cache, fault, monkeypatch):
    if fault == "full":
        monkeypatch.setattr(module, "SPARE_BYTES", shutil.disk_usage(model).total)
    elif fault == "shared":
        cache.mkdir()
        cache.chmod(0o777)
    else:
        cache.touch()
    assert answer(model, cache) == answer(model, cache, start_cache_gb=0)
    assert not entries(cache)


def test_a_change_of_weights_while_serving_writes_nothing(model, cache):
    load(resolve(model).weights, cache, read_only=True)
    assert not entries(cache)
