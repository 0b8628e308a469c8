"""A save gives back the weights that went in, from anywhere and at any TP size."""

import gc
import json
import shutil
from collections import Counter

import pytest
import torch
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from tensorizer import DecryptionParams, TensorDeserializer

from replicas import LocalReplica
from saving import Shards, contents, load_rank, resolve
from shardline.commands.convert import convert
from shardline_core.errors import SetupError
from shardline_core.storage.keys import read_key, write_new_key
from shardline_workers.checkpoints.formats import grid
from shardline_workers.checkpoints.saves import writer
from stores import http_server
from tiny import SIZES, write_model

FORMATS = ["safetensors", "tensorizer"]
PROMPT = list(range(20))


@pytest.mark.parametrize("encrypted", [False, True], ids=["plain", "encrypted"])
@pytest.mark.parametrize("format", FORMATS)
def test_an_int4_save_from_tp_2_loads_at_tp_1_and_3_from_everywhere(int4, format, encrypted, key, s3, tmp_path):
    key_file = key if encrypted else None
    on_disk = int4.save(tmp_path / "save", format, key_file)
    assert int4.saved.bytes == sum(map(len, contents(on_disk).values()))
    in_s3 = int4.save(f"{s3.uri}/{format}/{encrypted}", format, key_file)
    with http_server(tmp_path) as web:
        for source in (on_disk, f"{web.url}/save/", in_s3):
            for tp in (1, 3):
                loaded = Shards(source, key_file=key_file, tp=tp)
                assert loaded.checksum == int4.checksum
                assert (loaded.model.quantized, loaded.weights.scheme) == (True, int4.weights.scheme)
                assert loaded.model.files == int4.model.files
                loaded.weights.source.check_unchanged()


@pytest.mark.parametrize(("scheme", "dtype"), [("none", "float16"), ("int8", "bfloat16"), ("int4-128", "float32")])
def test_a_save_answers_exactly_as_its_source(original, tmp_path, scheme, dtype):
    save = Shards(original, quantize=scheme, dtype=dtype, tp=3).save(tmp_path)
    direct = LocalReplica(original, quantize=scheme, dtype=dtype, tp=2)
    assert LocalReplica(save, tp=2).score(PROMPT) == direct.score(PROMPT)


@settings(derandomize=True, database=None, deadline=None, max_examples=30)
@given(st.data())
def test_any_cut_can_be_saved_and_loaded_as_any_other(tmp_path_factory, key, data):
    def draw(*choices):
        return data.draw(st.sampled_from(choices))

    kv_heads, folder = draw(1, 2, 3), tmp_path_factory.mktemp("cuts")
    heads = kv_heads * draw(1, 2, 3)
    sizes = {
        "num_hidden_layers": 1,
        "num_key_value_heads": kv_heads,
        "num_attention_heads": heads,
        "head_dim": draw(2, 6, 24, 32, 40),
        "hidden_size": heads * draw(1, 7, 32),
        "intermediate_size": draw(5, 64, 200, 384),
        "vocab_size": draw(3, 64, 301),
        "tie_word_embeddings": draw(False, True),
        "attention_bias": draw(False, True),
        "mlp_bias": draw(False, True),
    }
    (folder / "config.json").write_text(json.dumps({"model_type": "llama"} | SIZES | sizes))
    scheme, key_file = draw("none", "int8", "int4-32", "int4-64", "int4-128", "fp8"), draw(None, key)
    flags = {"load_format": "dummy", "quantize": scheme, "dtype": draw("bfloat16", "float16", "float32")}
    backends = ["reference"] if scheme == "fp8" else [None, "reference"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(grid, "BLOCK_BYTES", draw(2000, 8 << 20))
        patch.setattr(writer, "FILE_BYTES", draw(20_000, 1 << 30))
        whole = Shards(folder, draw(*backends), **flags).checksum
        cut = Shards(folder, draw(*backends), tp=data.draw(st.integers(1, 7)), **flags)
        assert cut.checksum == whole
        cut.save(folder / "save", draw(*FORMATS), key_file)
        loaded = Shards(folder / "save", draw(*backends), key_file=key_file, tp=data.draw(st.integers(1, 7)))
    assert loaded.checksum == whole


def test_the_checksum_notices_any_change_or_move_even_in_a_copy(original):
    shards = Shards(original, "reference", quantize="int4-128", tp=6)
    (first, _), (second, _) = shards.ranks[:2]
    qkv, out = (linear.matrix for linear in second.linears[:2])  # its KV head, and its one scale, are the first's too
    seen = [shards.checksum]
    places = [qkv.weight.values[0], qkv.weight.values[-1], qkv.weight.scales[-1], qkv.bias, out.weight.scales[5]]
    for place in [*places, second.vectors[0].weight, first.vocabulary.head.matrix.weight.values[3]]:
        kept = place.clone()
        place.view(torch.uint8)[-1] ^= 0x80 if place.is_floating_point() else 1
        seen.append(shards.checksum)
        place.copy_(kept)
    values = first.linears[2].matrix.weight.values
    for moved in (values[[1, 0, *range(2, len(values))]], values.roll(1, 1)):
        kept = values.clone()
        values.copy_(moved)
        seen.append(shards.checksum)
        values.copy_(kept)
    assert len(set(seen)) == len(seen)
    assert shards.checksum == seen[0]


def test_an_unquantized_save_is_quantized_at_load_and_a_quantized_one_never_again(original, int4, tmp_path):
    plain = Shards(original, tp=3).save(tmp_path / "plain")
    assert not resolve(plain).quantized
    assert Shards(plain, quantize="int4-32", tp=2).checksum == int4.checksum
    packed = int4.save(tmp_path / "packed")
    assert int4.saved.bytes < sum(map(len, contents(plain).values())) / 3
    assert resolve(packed, quantize="int4wo-32").weights.version == resolve(packed).weights.version
    with pytest.raises(SetupError, match="already quantized to int4-32, so it cannot be quantized to int8"):
        resolve(packed, quantize="int8")


def test_a_tied_head_is_stored_only_if_it_differs_on_some_rank(tmp_path):
    model = write_model(tmp_path / "model", tie_word_embeddings=True)
    tied = Shards(model, tp=2)
    assert b"lm_head" not in b"".join(contents(tied.save(tmp_path / "tied")).values())
    tensors = {name: tensor.clone() for name, tensor in load_file(model / "model.safetensors").items()}
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
    tensors["lm_head.weight"][-1] += 1
    save_file(tensors, model / "model.safetensors")
    for scheme in ("none", "int8"):
        partly = Shards(model, tp=2, quantize=scheme)
        assert Shards(partly.save(tmp_path / scheme)).checksum == partly.checksum != tied.checksum


def test_the_libraries_themselves_open_a_saves_files(original, key, tmp_path):
    shards, expected = Shards(original), load_file(original / "model.safetensors")
    [safetensors] = shards.save(tmp_path / "a").glob("*.safetensors")
    [plain] = shards.save(tmp_path / "b", "tensorizer").glob("*.tensors")
    [encrypted] = shards.save(tmp_path / "c", "tensorizer", key).glob("*.tensors")
    for found in (
        load_file(safetensors),
        TensorDeserializer(plain, "cpu", verify_hash=True),
        TensorDeserializer(encrypted, "cpu", encryption=DecryptionParams.from_key(read_key(str(key)).secret)),
    ):
        assert found.keys() == expected.keys()
        assert all(torch.equal(found[name], tensor) for name, tensor in expected.items())


@pytest.mark.parametrize("format", FORMATS)
def test_an_encrypted_save_shows_neither_weights_nor_tokenizer(original, key, tmp_path, format):
    shards = Shards(original, "reference")  # whose tensors the writer is handed as they are held
    before, tensors = shards.checksum, load_file(original / "model.safetensors")
    secrets = [b"a private vocabulary", *(tensor.numpy().tobytes()[:32] for tensor in tensors.values())]
    plain = b"".join(contents(shards.save(tmp_path / "plain", format)).values())
    encrypted = b"".join(contents(shards.save(tmp_path / "encrypted", format, key)).values())
    assert all(secret in plain and secret not in encrypted for secret in secrets)
    assert shards.checksum == before


@pytest.mark.parametrize(("format", "encrypted"), [("safetensors", False), ("tensorizer", True)])
def test_a_rank_reads_its_own_part_once_and_reports_it(tmp_path, key, monkeypatch, format, encrypted):
    monkeypatch.setattr(grid, "BLOCK_BYTES", 64 << 10)
    key_file, reports = key if encrypted else None, []
    model = write_model(tmp_path / "model", vocab_size=20_000, num_hidden_layers=1)
    save = Shards(model, tp=2).save(tmp_path / "save", format, key_file)
    size = sum(map(len, contents(save).values()))
    with http_server(save) as web:
        weights = resolve(web.url, key_file=key_file, tp=4).weights
        web.sent.clear()
        load_rank(weights, 3, on_progress=lambda *report: reports.append(report))
    sent = Counter((path, start, end) for path, start, end in web.sent if start and "rank" in path)
    read = sum(end - start for _, start, end in sent)
    assert max(sent.values()) == 1
    assert size / 5 < read < size / 3.3
    assert reports[-1] == ("loading", pytest.approx(read, rel=0.01), reports[-1][1])


def test_a_model_outlives_its_source_and_a_save_keeps_its_overrides(original, tmp_path):
    source = shutil.copytree(original, tmp_path / "source")
    shards = Shards(source, hf_overrides={"rope_theta": 500.0, "eos_token_id": 7})
    shutil.rmtree(source)
    folder = shards.model.tokenizer_folder
    assert (folder / "tokenizer.json").read_bytes() == (original / "tokenizer.json").read_bytes()
    again = resolve(shards.save(tmp_path / "save"))
    assert (again.weights.architecture, again.end_tokens) == (shards.weights.architecture, (7,))
    del shards
    gc.collect()
    assert not folder.exists()


def test_the_version_follows_a_saves_content_and_not_its_place(int4, original, tmp_path):
    save = int4.save(tmp_path / "save")
    copy = shutil.copytree(save, tmp_path / "copy", copy_function=shutil.copyfile)
    other = Shards(original, quantize="int4-32", load_format="dummy").save(tmp_path / "other")
    assert resolve(save).weights.version == resolve(copy).weights.version != resolve(other).weights.version


def test_convert_writes_a_save_and_can_change_its_key(original, int4, key, tmp_path):
    def run(*arguments):
        return CliRunner().invoke(convert, list(map(str, arguments)), catch_exceptions=False).output

    first, second, third = (tmp_path / name for name in "abc")
    output = run(original, first, "--quantize", "int4-32", "--tp", 3, "--format", "tensorizer", "--key-file", key)
    assert f"MB to {first} (tensorizer, int4-32, TP 3, encrypted)" in output and "GB/s" in output
    with pytest.raises(SetupError, match="--source-key-file"):
        run(first, second)
    run(first, second, "--key-file", key)
    write_new_key(other := tmp_path / "other.key")
    with pytest.raises(SetupError, match=r"Wrong key.*--source-key-file"):
        run(second, third, "--key-file", other)
    run(second, third, "--source-key-file", key, "--key-file", other)
    assert Shards(third, key_file=other).checksum == int4.checksum
    with pytest.raises(SetupError, match="cannot be overwritten"):
        run(third, third, "--key-file", other, "--overwrite")
