"""A hub repository's subfolders and leftovers are read as transformers reads them."""

import json
import shutil

import pytest

from adapters import pin, write_adapter
from saving import Shards, resolve
from shardline_cluster.checks.probe import access_fault
from shardline_core.errors import SetupError
from shardline_core.storage.confinement import confined
from shardline_workers.checkpoints.sources.side_files import TOOL_TEMPLATE


@pytest.mark.parametrize("lists", [True, False])
def test_a_subfolder_is_a_model_with_its_own_files(hub, plain, lists):
    hub.lists, checksum = lists, Shards(plain).checksum
    for name in ("run/checkpoint-500", "other"):
        folder = shutil.copytree(plain, hub.folder / name)
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"a": "old.safetensors"}}))
        (folder / TOOL_TEMPLATE).parent.mkdir()
        (folder / TOOL_TEMPLATE).write_text(name)
    Shards(plain).save(hub.folder / "save")
    shards = Shards("team/model/run/checkpoint-500")
    assert (shards.checksum, shards.model.files[TOOL_TEMPLATE]) == (checksum, b"run/checkpoint-500")
    assert shards.weights.source.describe().endswith("/run/checkpoint-500")
    assert access_fault(shards.weights.source) is None
    assert resolve("team/model/other").weights.version != shards.weights.version
    assert pin("team/model/" + write_adapter(hub.folder / "lora", plain).name, plain).hashes
    with pytest.raises(SetupError, match="does not exist, here or on the hub"):
        resolve("team/model/checkpoint-9")
    with confined(("hf://team/model/save",)):
        assert Shards("team/model/save").checksum == checksum
        with pytest.raises(SetupError, match="outside --admin-paths"):
            resolve("team/model/other")
