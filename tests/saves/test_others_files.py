"""Files that other programs wrote. vLLM's are laid out here by its rules; vLLM itself is not run."""

import shutil

import pytest
import torch
from safetensors.torch import load_file
from tensorizer import EncryptionParams, TensorSerializer
from transformers import LlamaForCausalLM

from saving import Shards, flip, resolve
from shardline_core.errors import SetupError
from stores import http_server
from tiny import SIZES, write_model

HEAD_DIM, KV_HEADS = SIZES["head_dim"], 2


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    sizes = {"num_attention_heads": 4, "num_key_value_heads": KV_HEADS, "attention_bias": True, "mlp_bias": True}
    return write_model(tmp_path_factory.mktemp("model"), **sizes)


def serialize(path, content, secret=None):
    serializer = TensorSerializer(path, encryption=secret and EncryptionParams(secret))
    (serializer.write_state_dict if isinstance(content, dict) else serializer.write_module)(content)
    serializer.close()
    return path


def vllm_rank(tensors, rank, tp):
    own = {".vllm_tensorized_marker": torch.empty(1, device="meta")}
    own["model.layers.0.self_attn.attn._k_scale"] = torch.tensor(1.0)
    own["model.layers.0.self_attn.rotary_emb.cos_sin_cache"] = torch.ones(8, HEAD_DIM)
    for name, tensor in tensors.items():
        if "q_proj" in name:
            kv = [tensors[name.replace("q_proj", other)] for other in ("k_proj", "v_proj")]
            kv = [each.chunk(min(tp, KV_HEADS))[rank // max(1, tp // KV_HEADS)] for each in kv]
            own[name.replace("q_proj", "qkv_proj")] = torch.cat([tensor.chunk(tp)[rank], *kv])
        elif "gate_proj" in name:
            up = tensors[name.replace("gate_proj", "up_proj")]
            own[name.replace("gate_proj", "gate_up_proj")] = torch.cat([tensor.chunk(tp)[rank], up.chunk(tp)[rank]])
        elif name.endswith(("o_proj.weight", "down_proj.weight")):
            own[name] = tensor.chunk(tp, 1)[rank].clone()
        elif "embed_tokens" in name or "lm_head" in name:
            own[name] = torch.cat([tensor, torch.zeros(-len(tensor) % 64, tensor.shape[1])]).chunk(tp)[rank].clone()
        elif not any(fused in name for fused in ("k_proj", "v_proj", "up_proj")):
            own[name] = tensor.clone()
    return own


def write_vllm(model, folder, tp):
    for rank in range(tp):
        name = f"model-rank-{rank:03}.tensors" if tp > 1 else "model.tensors"
        serialize(folder / name, vllm_rank(load_file(model / "model.safetensors"), rank, tp))
    return folder / ("model-rank-%03d.tensors" if tp > 1 else "model.tensors")


@pytest.mark.parametrize("tied", [False, True])
def test_a_serialized_transformers_model_loads_with_a_config_from_a_uri(tmp_path, s3, tied):
    model = write_model(tmp_path / "model", tie_word_embeddings=tied)
    (model / "tokenizer.json").write_text("{}")
    (folder := tmp_path / "files").mkdir()
    (module := LlamaForCausalLM.from_pretrained(model, dtype=torch.bfloat16)).save_pretrained(tmp_path / "rounded")
    file = serialize(folder / "llama.tensors", module)
    shutil.copy(file, folder / "no suffix")
    expected, uri = Shards(tmp_path / "rounded").checksum, s3.upload(folder, f"plain-{tied}")
    with pytest.raises(SetupError, match=r"has no config\.json.*--model-config"):
        resolve(file)
    with http_server(tmp_path) as web:
        flags = {"model_config": f"{web.url}/model/config.json", "tokenizer": f"{web.url}/model", "dtype": "bfloat16"}
        for source in (file, folder, f"{web.url}/files/llama.tensors", uri):
            loaded = Shards(source, tp=2, **flags)
            assert loaded.checksum == expected
        assert Shards(f"{web.url}/files/no%20suffix", load_format="tensorizer", **flags).checksum == expected
    assert (loaded.model.tokenizer_folder / "tokenizer.json").read_text() == "{}"


@pytest.mark.parametrize("written", [1, 2, 4])
def test_vllms_ranks_load_at_any_tp_size(model, tmp_path, written):
    template, expected = write_vllm(model, tmp_path, written), Shards(model, quantize="int4-32").checksum
    flags = {"model_config": str(model), "quantize": "int4-32"}
    with http_server(tmp_path) as web:
        for source, tp, readers in [(template, 1, 1), (tmp_path, 2, 8), (f"{web.url}/{template.name}", 3, 4)]:
            assert Shards(source, tp=tp, readers=readers, **flags).checksum == expected


def test_a_missing_rank_is_noticed(model, tmp_path):
    template = write_vllm(model, tmp_path, 4)
    for rank, message in [(3, "that every rank's file is there"), (0, r"rank-000\.tensors is missing")]:
        (tmp_path / (template.name % rank)).unlink()
        with pytest.raises(SetupError, match=message):
            Shards(template, model_config=str(model))


def test_damage_is_caught_by_the_files_own_hashes(model, tmp_path):
    file = serialize(tmp_path / "model.tensors", load_file(model / "model.safetensors"))
    whole = file.read_bytes()
    header = whole.rindex(b"model.norm.weight") - 13
    for position in (0, 5, 70, 100, header + 4, header + 20, len(whole) // 2, len(whole) - 20):
        flip(file, position)
        with pytest.raises(SetupError, match=r"model\.tensors"):
            Shards(file, model_config=str(model))
        file.write_bytes(whole)
    for length in (40, 1000, len(whole) - 20):
        file.write_bytes(whole[:length])
        with pytest.raises(SetupError, match=r"model\.tensors is truncated"):
            Shards(file, model_config=str(model))


def test_a_tensor_with_no_data_or_of_integers_is_refused(model, tmp_path):
    for tensor, message in [(torch.empty(72, device="meta"), "has no data"), (torch.ones(72).char(), "is int8")]:
        file = serialize(tmp_path / "a.tensors", load_file(model / "model.safetensors") | {"model.norm.weight": tensor})
        with pytest.raises(SetupError, match=rf"model\.norm\.weight .*{message}"):
            Shards(file, model_config=str(model))


def test_an_encrypted_file_takes_its_raw_key(model, key, tmp_path):
    (raw := tmp_path / "vllm.key").write_bytes(secret := bytes(range(32)))
    file = serialize(tmp_path / "model.tensors", vllm_rank(load_file(model / "model.safetensors"), 0, 1), secret)
    assert Shards(file, model_config=str(model), key_file=raw).checksum == Shards(model).checksum
    for key_file, message in [(key, "Wrong key"), (None, "no key was given")]:
        with pytest.raises(SetupError, match=message):
            Shards(file, model_config=str(model), key_file=key_file)


def test_a_sharded_checkpoint_or_a_lone_file_loads_from_anywhere(model, tmp_path, s3):
    sharded = write_model(tmp_path / "sharded", shard_size="100KB")
    expected = Shards(sharded).checksum
    with http_server(tmp_path) as web:
        web.ranges = False
        for source in (f"{web.url}/sharded", s3.upload(sharded, "sharded")):
            assert Shards(source, tp=2).checksum == expected
    assert Shards(model / "model.safetensors").checksum == Shards(model).checksum
    (tmp_path / "model.bin").write_bytes(b"\x80\x04 a pickle")
    with pytest.raises(SetupError, match=r"Pickled \.bin"):
        resolve(tmp_path / "model.bin", model_config=str(model))
