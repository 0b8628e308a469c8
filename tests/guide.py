"""Runs the commands of docs/deploy.md, as they are written there."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import openai
import psutil

from namespaces import HEAD
from shardline import Client

PAGE = Path(__file__).parents[1] / "docs/deploy.md"
URL = "http://127.0.0.1:8000"


def blocks(language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", PAGE.read_text())


class DeployGuide:
    """A shell whose API key lasts from one block to the next, and then what `traffic` needs of a server."""

    def __init__(self, folder, env, model, more_settings):
        self.folder, self.source, self.model, self.unrun, self.output = folder, model, str(model), blocks("sh"), ""
        path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
        self.env = (
            os.environ | env | {"PATH": path, "XDG_STATE_HOME": str(folder), "RAY_ADDRESS": HEAD}
        )  # auto finds no other
        self.key_file = folder / "shardline/admin-8000.key"
        [settings] = blocks("yaml")
        (folder / "shardline.yaml").write_text(re.sub("model: .*", f"model: {model}", settings) + more_settings)

    def rename(self, name):
        """From the next start on."""
        with (self.folder / "shardline.yaml").open("a") as settings:
            settings.write(f"served-model-name: {name}\n")
        self.model = name

    def follow(self, words):
        """The first block that has those words."""
        block = next(block for block in blocks("sh") if words in block)
        self.unrun = [each for each in self.unrun if each != block]
        result = self.shell(f'{block}\nprintf %s "$SHARDLINE_API_KEY" > key')
        self.env["SHARDLINE_API_KEY"] = (self.folder / "key").read_text() if not result.returncode else ""
        return result

    def shell(self, script):
        command = ["bash", "-euo", "pipefail", "-c", script]
        result = subprocess.run(command, env=self.env, cwd=self.folder, capture_output=True, text=True, timeout=600)
        self.output += result.stdout + result.stderr
        print(script, result.stdout, result.stderr, sep="\n")
        return result

    @property
    def admin(self):
        return Client(URL, admin_key=self.key_file.read_text())

    @property
    def client(self):
        return openai.OpenAI(base_url=f"{URL}/v1", api_key=self.env["SHARDLINE_API_KEY"], max_retries=0)

    @property
    def log(self):
        return Path(self.env["RAY_TMPDIR"], "ray/session_latest/logs/shardline-default.log").read_text()

    def messages(self):
        return "\n".join(json.loads(line)["message"] for line in self.log.splitlines())

    def status(self):
        return self.admin.status()

    def ranks(self):
        return [psutil.Process(rank["pid"]) for replica in self.status()["replicas"] for rank in replica["ranks"]]
