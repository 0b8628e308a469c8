"""What each process of a server imports, and its priority, when it starts as a user's shell starts it."""

import json
import os
import subprocess
import sys

import psutil
import pytest

from adapters import write_adapter
from serving import Server, has_torch, niceness, shardline

ANSWER = {"type": "json_schema", "json_schema": {"name": "answer", "schema": {"type": "boolean"}}}


@pytest.fixture(scope="module")
def fresh(tiny_model, tmp_path_factory):
    flags = ["--adapters", f"first={write_adapter(tmp_path_factory.mktemp('adapter'), tiny_model)}"]
    with Server(tiny_model, *flags, "--log-format", "json", fresh=True, fork_ranks=False) as server:
        yield server


@pytest.mark.parametrize(
    ("module", "absent"),
    [
        ("shardline", {"torch", "ray"}),
        ("shardline_router.server", {"torch", "ray"}),
        ("shardline.commands.run_server", {"torch", "ray"}),  # Ray reads its variables as it is imported
        ("shardline_router.hosting.session", {"torch"}),
        ("shardline_cluster.control.actor", {"torch", "huggingface_hub"}),  # and so does the hub's library
    ],
)
def test_importing_leaves_the_heavy_libraries_out(module, absent):
    script = f"import sys, {module}; print(*sys.modules)"
    imported = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert absent.isdisjoint(imported)


def test_the_command_line_imports_no_torch(fresh):
    for arguments in (["--help"], ["admin", "flush-cache", "--url", fresh.url]):
        result = shardline(*arguments, env=fresh.env | {"PYTHONPROFILEIMPORTTIME": "1"}, fresh=True)
        imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
        assert (result.returncode, "click" in imported, "torch" in imported) == (0, True, False)


def test_the_router_never_imports_torch(fresh, tiny_model, tmp_path):
    fresh.admin.load(tiny_model)
    fresh.admin.add_adapter("second", write_adapter(tmp_path, tiny_model, seed=2))
    for model in (fresh.model, "first", "second"):
        messages = [{"role": "user", "content": "Is it?"}]
        reply = fresh.client.chat.completions.create(model=model, messages=messages, response_format=ANSWER, seed=0)
        assert json.loads(reply.choices[0].message.content) in (True, False)
    assert (has_torch(fresh.process), has_torch(fresh.ranks()[0])) == (False, True)


def test_ranks_and_the_controller_have_the_commands_priority(fresh):
    assert psutil.Process(fresh.ranks()[0].ppid()).environ()["RAY_worker_niceness"] == "0"
    assert niceness(fresh.ranks()[0]) == niceness(fresh.controller()) == {os.nice(0)}


def test_the_controllers_lines_reach_the_routers_log(fresh):
    operation = fresh.admin.quantize("int8")
    fresh.wait_for_log(f"{operation.id} is done")
    lines = [json.loads(line) for line in fresh.log.splitlines()]
    assert any(line["message"].startswith("Quantizing to") for line in lines)
    asked, done = [line for line in lines if line["message"].startswith(operation.id)]
    assert (asked["logger"], asked["request_id"]) == ("shardline_router.admin.operations", done["request_id"])
