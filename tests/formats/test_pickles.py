"""Only `convert --allow-pickle` reads .bin files, and it runs none of their code."""

import json
import os
import shutil

import pytest
import torch
from click.testing import CliRunner
from safetensors.torch import load_file

from saving import Shards, resolve
from shardline.commands.convert import convert
from shardline_core.errors import SetupError
from stores import http_server


def run(*arguments):
    return CliRunner().invoke(convert, list(map(str, arguments)), catch_exceptions=False)


@pytest.mark.parametrize("layout", ["one file", "before zip", "shards"])
def test_bin_files_convert_only_when_asked(plain, hub, tmp_path, layout):
    hub.folder.mkdir()
    shutil.copy(plain / "config.json", hub.folder)
    tensors = load_file(plain / "model.safetensors")
    files = {name: f"pytorch_model{f'-{len(name) % 2}' * (layout == 'shards')}.bin" for name in tensors}
    for file in set(files.values()):
        own = {name: tensors[name].t().contiguous().t() for name in tensors if files[name] == file}  # by columns
        torch.save(own, hub.folder / file, _use_new_zipfile_serialization=layout != "before zip")
    if layout == "shards":
        (hub.folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": files}))
    for attempt in (lambda: resolve(hub.folder), lambda: run(hub.folder, tmp_path / "refused")):
        with pytest.raises(SetupError, match="shardline convert --allow-pickle SOURCE TARGET"):
            attempt()
    expected = Shards(plain, quantize="int8").checksum
    with http_server(hub.folder) as server:
        for number, source in enumerate([hub.folder, "team/model", server.url]):
            run(source, save := tmp_path / f"save-{number}", "--allow-pickle", "--quantize", "int8", "--tp", 2)
            assert Shards(save).checksum == expected


class MakesFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_a_file_with_more_than_tensors_is_refused_and_not_run(plain, tmp_path):
    shutil.copy(plain / "config.json", tmp_path)
    contents = {"other objects than tensors": {"x": MakesFolder(tmp_path / "ran")}, "state_dict alone": {"epoch": 3}}
    for message, content in contents.items():
        torch.save(content, tmp_path / "pytorch_model.bin")
        with pytest.raises(SetupError, match=message):
            run(tmp_path, tmp_path / "save", "--allow-pickle")
    assert not (tmp_path / "ran").exists()
