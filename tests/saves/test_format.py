"""Each format version is permanent: old saves open, and new ones are as docs/save-format.md says."""

import hashlib
import hmac
import json
import tarfile
from pathlib import Path

import numpy as np
import pytest
from cryptography.hazmat.primitives.ciphers import aead
from safetensors.torch import load_file

from replicas import LocalReplica
from saving import Shards
from shardline_kernels.quantizer import Quantizer

PROMPT = list(range(20))


@pytest.fixture(scope="module")
def old(tmp_path_factory):
    """The saves in the archive must never be written again: they stand for those that users have."""
    with tarfile.open(Path(__file__).with_name("version-1.tar.xz")) as archive:
        archive.extractall(folder := tmp_path_factory.mktemp("version-1"), filter="data")
    return folder


@pytest.mark.parametrize("name", ["safetensors", "safetensors-encrypted", "tensorizer", "tensorizer-encrypted"])
def test_a_version_1_save_still_opens(old, name):
    key_file = old / "fixture.key" if "encrypted" in name else None
    expected = json.loads((old / "expected.json").read_text())
    assert Shards(old / name, key_file=key_file, tp=3).checksum == expected["checksum"]
    replica = LocalReplica(old / name, key_file=key_file and str(key_file), backend="reference")
    assert replica.score(PROMPT) == pytest.approx(expected["logprobs"], abs=1e-3)


@pytest.mark.parametrize("scheme", ["none", "auto", "fp8"])
def test_so_does_one_of_each_other_kind_of_scheme(old, scheme):
    """That of auto names matrices as the model's code stacks them."""
    expected = json.loads((old / f"expected-{scheme}.json").read_text())
    assert Shards(old / scheme, "reference", tp=3).checksum == expected["checksum"]


@pytest.mark.parametrize("name", ["gguf", "nvfp4", "exl2"])
def test_a_version_2_save_still_opens(tmp_path, name):
    """These are never written again either. The logprobs are transformers', on the sources' dequantized weights."""
    with tarfile.open(Path(__file__).with_name("version-2.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    expected = json.loads((tmp_path / "expected.json").read_text())[name]
    shards = Shards(tmp_path / name, tp=3)
    assert shards.checksum == expected["checksum"]
    replica = LocalReplica(tmp_path / name, backend="reference")
    assert replica.score(PROMPT) == pytest.approx(expected["logprobs"], abs=1e-3)
    assert format_version(shards.save(tmp_path / "again")) == 2


@pytest.mark.parametrize("format", ["safetensors", "tensorizer"])
def test_a_version_3_save_still_opens(old, tmp_path, format):
    """These hold the weights of the version 1 saves, under the same key, and are never written again."""
    with tarfile.open(Path(__file__).with_name("version-3.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    shards = Shards(tmp_path / format, key_file=old / "fixture.key", tp=3)
    assert shards.checksum == json.loads((old / "expected.json").read_text())["checksum"]
    again = shards.save(tmp_path / "again", format, old / "fixture.key")
    assert format_version(tmp_path / format) == format_version(again) == 3


@pytest.mark.parametrize("family", ["qwen3_next", "nemotron_h", "lfm2"])
def test_a_save_of_a_hybrid_still_opens(tmp_path, family):
    """These are never written again. They pin the names of fused tensors' parts, and the logprobs are transformers'."""
    with tarfile.open(Path(__file__).with_name("hybrids.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    expected = json.loads((tmp_path / "expected.json").read_text())[family]
    assert LocalReplica(tmp_path / family).score(PROMPT) == pytest.approx(expected, abs=1e-3)


def test_a_save_is_written_in_the_earliest_version_that_holds_it(old, tmp_path):
    assert format_version(Shards(old / "auto").save(tmp_path / "again")) == 1


def format_version(save):
    return json.loads((save / "shardline-manifest.json").read_text())["format_version"]


def read_by_the_manual(save, secret):
    """Each tensor of an encrypted safetensors save, with none of Shardline's code."""

    def derive(purpose):
        return hmac.digest(secret, b"shardline " + purpose.encode(), "sha256")

    manifest, files = json.loads((save / "shardline-manifest.json").read_text()), {}
    digest, text = manifest.pop("digest"), json.dumps(manifest, sort_keys=True, separators=(",", ":"))
    assert hmac.digest(derive("manifest"), text.encode(), "sha256").hex() == digest
    assert derive(f"check {manifest['id']}")[:16].hex() == manifest["key_check"]
    for name, file in manifest["files"].items():
        cipher, files[name] = aead.AESGCM(derive(f"gcm {file['salt']}")), b""
        with (save / name).open("rb") as stream:
            for length, check in file["blocks"]:
                offset, block = stream.tell(), stream.read(length)
                if offset == 0 and name.endswith(".safetensors"):
                    assert hashlib.sha256(block).hexdigest() == check
                else:
                    block = cipher.decrypt(offset.to_bytes(12, "big"), block + bytes.fromhex(check), None)
                files[name] += block
            assert not stream.read()
    for name, tensor in manifest["tensors"].items():
        whole = np.zeros((*tensor["shape"], 1)[:2], np.float32)
        for piece in tensor["pieces"]:
            part, data = whole[slice(*piece["rows"]), slice(*piece["columns"])], files[piece["file"]]
            rows, columns = part.shape
            if tensor["dtype"] == "int4":
                words = np.frombuffer(data, "i1", rows * -(-columns // 8) * 4, piece["offset"]).reshape(rows, -1, 4)
                part[:] = np.concatenate([words & 15, words >> 4 & 15], 2).reshape(rows, -1)[:, :columns] - 8
            else:
                part[:] = np.frombuffer(data, tensor["dtype"], part.size, piece["offset"]).reshape(part.shape)
        yield name, whole.reshape(tensor["shape"])


def test_a_reader_written_from_the_manual_gets_the_weights(original, key, tmp_path):
    save = Shards(original, quantize="int4-64", tp=3).save(tmp_path, key_file=key)
    found = dict(read_by_the_manual(save, bytes.fromhex(key.read_text())))
    for name, tensor in load_file(original / "model.safetensors").items():
        weight = found.pop(name)
        if tensor.ndim == 2:
            bits, group = (4, 64) if ".layers." in name else (8, 32)
            weight = weight * found.pop(f"{name}.scales").repeat(group, 1)[:, : weight.shape[1]]
            tensor = Quantizer()(tensor, bits, group).dequantize()
        assert np.array_equal(weight, tensor.numpy())
    assert not found
