"""An adapter is the same from every kind of storage."""

import shutil

import pytest
from click.testing import CliRunner

from adapters import pin, write_adapter
from shardline.commands.convert import convert
from shardline_workers.lora.files import read_pinned
from stores import http_server, shared_s3_server


@pytest.fixture(scope="module")
def folder(plain, tmp_path_factory):
    return write_adapter(tmp_path_factory.mktemp("adapter"), plain)


def assert_same(adapter, folder, plain):
    ours, expected = read_pinned(adapter).tensors, read_pinned(pin(folder, plain)).tensors
    assert ours.keys() == expected.keys()
    assert all(ours[name].equal(tensor) for name, tensor in expected.items())


def test_from_the_hub_on_a_node_that_has_not_cached_it(plain, folder, hub, tmp_path):
    shutil.copytree(folder, hub.folder)
    adapter = pin("team/model", plain)
    shutil.rmtree(tmp_path / "cache")
    assert adapter.id == pin(folder, plain).id
    assert_same(adapter, folder, plain)


def test_over_http(plain, folder):
    with http_server(folder) as server:
        for source in (server.url, f"{server.url}/adapter_model.safetensors"):
            assert_same(pin(source, plain), folder, plain)


@pytest.mark.parametrize("form", ["safetensors", "tensorizer"])
def test_converted_to_s3(plain, folder, form, monkeypatch):
    s3 = shared_s3_server()
    for name, value in s3.env.items():
        monkeypatch.setenv(name, value)
    target = f"{s3.uri}/adapter-{form}"
    for flags in ([], ["--overwrite"]):
        CliRunner().invoke(convert, [str(folder), target, "--format", form, *flags], catch_exceptions=False)
    assert_same(pin(target, plain), folder, plain)
