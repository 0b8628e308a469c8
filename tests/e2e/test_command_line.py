import json
import socket
import stat

import pytest

from serving import shardline
from tiny import write_model, write_servable_model


def assert_one_line(result, *words):
    assert result.returncode != 0
    [line] = result.stderr.splitlines()
    assert all(word in line for word in ("error: ", *words)), line


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--tp", "0"], ["--tp", "0"]),
        (["--tensor-parallel-size", "two"], ["two"]),
        (["--dtype", "int3"], ["--dtype", "bfloat16"]),
        (["--quantize", "int3"], ["int3", "int8"]),
        (["--prefill-seconds", "nan"], ["nan"]),
        (["--hf-overrides", "{"], ["--hf-overrides", "JSON"]),
        (["--device", "cuda"], ["--device cuda", "GPU"]),
        (["--replcas", "2"], ["--replcas", "--replicas"]),
        (["--replicas", "3:2"], ["--replicas 3:2", "range"]),
        (["--host", "0.0.0.0"], ["--api-key", "--allow-anonymous"]),
        (["--allowed-origins", "app.example"], ["app.example", "not an origin"]),
        (["--api-key", ""], ["--api-key", "empty"]),
        (["--revision", "v2"], ["--revision", "folder"]),
        (["--max-model-len", "5000"], ["5000", "1024"]),
    ],
    ids=" ".join,
)
def test_a_bad_flag_gets_one_line(tiny_model, flags, words):
    assert_one_line(shardline("serve", tiny_model, "--port", 0, *flags), *words)


def test_a_bad_model_gets_one_line(tmp_path):
    assert_one_line(shardline("serve", tmp_path / "nowhere", "--port", 0), "nowhere", "does not exist")
    assert_one_line(shardline("serve", tmp_path, "--port", 0), "config.json")
    assert_one_line(shardline("serve", write_model(tmp_path), "--port", 0), "--tokenizer")


def test_weights_that_a_rank_cannot_load_end_the_server_with_the_cause(tmp_path):
    file = write_servable_model(tmp_path) / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-9])
    result = shardline("serve", tmp_path, "--port", 0, "--tp", 2, "--admin-key", "k")
    assert result.returncode == 1
    assert "Traceback" not in result.stderr
    assert f"{file} is not a whole safetensors file" in result.stderr.splitlines()[-1]


def test_a_busy_port_and_a_dead_address_get_one_line(tiny_model):
    with socket.create_server(("127.0.0.1", 0)) as busy, socket.socket() as dead:
        dead.bind(("127.0.0.1", 0))
        port, address = busy.getsockname()[1], f"127.0.0.1:{dead.getsockname()[1]}"
        assert_one_line(shardline("serve", tiny_model, "--port", port), str(port), "in use")
        assert_one_line(shardline("serve", tiny_model, "--port", 0, "--ray-address", address), address)
        assert_one_line(shardline("chat", "hello", "--url", address), address, "shardline serve")


def test_chat_keeps_the_conversation(server):
    turns, messages, answers = ["My name is Ada.", "What is my name?"], [], []
    for turn in turns:
        messages.append({"role": "user", "content": turn})
        reply = server.client.chat.completions.create(
            model=server.model, messages=messages, temperature=0, max_tokens=12
        )
        answers.append(reply.choices[0].message.content)
        messages.append({"role": "assistant", "content": answers[-1]})
    chat = ["chat", "--url", server.url, "--temperature", 0, "--max-tokens", 12]
    assert shardline(*chat, env=server.env, input="\r\n\r\n".join(turns)).stdout == "\n".join(answers) + "\n"
    assert shardline(*chat, turns[0], env=server.env).stdout == answers[0] + "\n"
    assert_one_line(shardline(*chat, "hello"), "key")


def test_admin_finds_the_generated_key_which_is_private_and_never_logged(server):
    for arguments in (["status", "--url", server.url], ["--url", server.url, "status"]):
        assert json.loads(shardline("admin", *arguments, env=server.env).stdout)["replicas"][0]["state"] == "ready"
    assert_one_line(shardline("admin", "status", "--url", server.url, "--admin-key", server.api_key), "key")
    assert stat.S_IMODE(server.key_file.stat().st_mode) == 0o600
    assert server.admin_key not in server.log
    assert server.api_key not in server.log
