"""Several models on the command line, in a config file and in a request, up to each one's settings."""

import re
import shlex
from pathlib import Path

import msgspec
import pytest

from serving import shardline
from shardline.inputs.flags import from_keywords
from shardline.main import serve
from shardline_core.deployments import added_model
from shardline_core.errors import ApiError, SetupError
from shardline_core.settings import ServeSettings

CLEAN = """\
quantize: int8
max-model-len: 2048
models:
  - name: chat
    source: org/large
    replicas: 1:2
    served-model-name: [gpt]
    adapters: [a=x, b=y]
  - name: embedder
    model: org/small
    quantization: none
    max-model-len: auto
    runner: pooling
    convert: embed
  - spare=org/other
port: 0
"""
AS_A_MAPPING = """\
models:
  chat: {source: org/large, replicas: "1:2", served-model-name: gpt, lora-modules: "a=x,b=y"}
  embedder: {source: org/small, quantize: none, max-model-len: -1, task: embed}
  spare: org/other
quantize: int8
max-model-len: 2048
port: 0
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    for name in ("SHARDLINE_API_KEY", "SHARDLINE_ADMIN_KEY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.chdir(tmp_path)


def parse(line="", config=None):
    if config is not None:
        Path("my.yaml").write_bytes(config.encode())
        line += " --config my.yaml"
    params = serve.make_context("serve", shlex.split(line)).params
    return ServeSettings(**{name: value for name, value in params.items() if name != "download_dir"})


def sources(settings):
    return {each.model_name: each.model for each in settings.deployments}


def test_every_model_on_the_command_line_gets_the_flags():
    settings = parse("org/a --replicas 0:2 b=org/b --port 1 org/c=./c")
    assert sources(settings) == {"org/a": "org/a", "b": "org/b", "org/c": "./c"}
    assert {(each.replicas, each.port, each.models) for each in settings.deployments} == {("0:2", 1, ())}
    assert msgspec.convert(msgspec.to_builtins(settings), ServeSettings) == settings


def test_one_named_model_keeps_its_aliases():
    assert parse("a=org/a --served-model-name b") == ServeSettings(model="org/a", served_model_name=("a", "b"))


@pytest.mark.parametrize("source", ["runs/lr=0.1", "./lr=1", "/runs/lr=1", "https://host.test/m?signature=a"])
def test_a_source_may_have_an_equals_sign(source):
    Path("runs/lr=0.1").mkdir(parents=True)
    assert parse(source) == ServeSettings(model=source)
    assert sources(parse(f"name={source}")) == {"name": source}


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("a a", "Two models are named 'a'"),
        ("a=x b a=y", "Two models are named 'a'"),
        ("a b=", "Write SOURCE, or NAME=SOURCE"),
        ("=b", "Write SOURCE, or NAME=SOURCE"),
        ("a b --served-model-name c", "--served-model-name belongs to one model"),
        ("a b --adapters c=d", "--adapters belongs to one model"),
        (" ".join(map(str, range(257))), "at most 256"),
    ],
    ids=lambda value: value[:30],
)
def test_models_that_clash_are_refused(line, words):
    with pytest.raises(SetupError, match=words):
        parse(line)


@pytest.mark.parametrize(
    ("flags", "task"),
    [
        ("--task score", "rerank"),
        ("--task embedding", "embed"),
        ("--runner pooling", "pooling"),
        ("--convert embed --runner pooling", "embed"),
        ("--runner pooling --convert classify", "rerank"),
        ("--runner generate --convert none", "generate"),
        ("--runner auto --convert auto", "auto"),
    ],
)
def test_vllms_ways_to_name_a_task_work(flags, task):
    words = flags.replace("--", "").split()
    assert parse(f"m {flags}") == ServeSettings(model="m", task=task)
    assert from_keywords(ServeSettings, dict(zip(words[::2], words[1::2], strict=True))).task == task


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        AS_A_MAPPING,
        CLEAN.replace("  ", "\t"),
        "\ufeff" + CLEAN.replace("\n", " \r\n\r\n"),
        re.sub(r"[\w-]+:(?!\d)", lambda key: key[0].upper().replace("-", "_"), CLEAN),
    ],
    ids=["clean", "mapping", "tabs", "BOM, CRLF and blank lines", "letter case"],
)
def test_a_models_own_settings_override_the_shared_ones(text):
    shared = {"quantize": "int8", "max_model_len": 2048, "port": 0, "threads": 3}
    chat = {"served_model_name": ("chat", "gpt"), "replicas": "1:2", "adapters": "a=x,b=y"}
    assert parse("--threads 3", text).deployments == (
        ServeSettings(model="org/large", **shared, **chat),
        ServeSettings(model="org/small", served_model_name=("embedder",), task="embed", port=0, threads=3),
        ServeSettings(model="org/other", served_model_name=("spare",), **shared),
    )


def test_the_documented_file_is_read():
    [text] = re.findall(r"(?s)```yaml\n(.*?)```", (Path(__file__).parents[2] / "docs/several-models.md").read_text())
    schemes = {each.model_name: each.quantize for each in parse(config=text).deployments}
    assert schemes == {"chat": "int8", "small": "int8", "embedder": "none", "reranker": "int8"}


def test_a_model_on_the_command_line_replaces_the_files():
    assert parse("m", CLEAN) == ServeSettings(model="m", quantize="int8", max_model_len=2048, port=0)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("models:\n- source: a\n  port: 1", "port is the whole server's"),
        ("models:\n- source: a\n  replcas: 1", "Did you mean replicas"),
        ("models:\n- source: a\n  model: b", "already set on line 2"),
        ("models:\n- source: a\n  tp: 0", "not in the range"),
        ("models:\n- source: a\n  name: [b, c]", "one name"),
        ("models:\n- source: a\n- name: b", "has no source"),
        ("models:\n- a\n- b=", "NAME=SOURCE"),
        ("models:\n- a\n- [b]", "`name: value`"),
        ("model: a\n\nmodels: [b]", "names its models twice"),
        ("models: [a]\n\nmodels: [b]", "names its models twice"),
        ("\n\nmodels: a, b", "takes a list"),
        ("\n\nmodels: []", "takes a list"),
    ],
)
def test_a_mistake_among_the_models_names_its_line(text, words):
    with pytest.raises(SetupError, match=rf"^my.yaml, line 3: .*{words}"):
        parse(config=text)


def test_a_source_that_proves_wrong_later_names_its_line():
    Path("my.yaml").write_text("port: 0\nmodels:\n- name: a\n  source: ./none\n")
    assert shardline("serve", "--config", "my.yaml").stderr.endswith("(my.yaml, line 4, sets model)\n")


def test_an_added_model_takes_the_shared_settings_but_none_that_describe_a_checkpoint():
    server = parse("a --served-model-name x --revision r --load-format dummy --speculate org/draft --threads 1 -tp 2")
    body = {"name": "b", "source": "org/b", "tensor-parallel-size": 1, "replicas": 2, "adapters": {"l": "org/l"}}
    own = {"served_model_name": ("b",), "replicas": "2", "adapters": "l=org/l", "task": "rerank"}
    assert added_model(server, body | {"settings": {"task": "score"}, "dtype": None}) == ServeSettings(
        model="org/b", threads=1, **own
    )
    assert added_model(server, {"source": "org/b"}).model_names == ("org/b",)


@pytest.mark.parametrize(
    ("field", "value", "words"),
    [
        ("source", None, "source is required"),
        ("source", 3, "printable text"),
        ("name", "a\nb", "printable text"),
        ("name", " ", "printable text"),
        ("tp", 0, ">= 1"),
        ("tp", "2", "Expected `int`"),
        ("task", "sing", "one of auto, embed"),
        ("replicas", True, "replicas cannot be True"),
        ("tokenizer", "x" * 5000, "1 to 4096"),
        ("port", 1, "whole server's"),
        ("quantise", "int8", "Did you mean quantize"),
        ("model", "b", "as `name`"),
        ("settings", [], "must be an object"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_mistake_in_an_added_model_names_its_field(field, value, words):
    with pytest.raises(ApiError, match=words) as error:
        added_model(ServeSettings(), {"name": "b", "source": "org/b"} | {field: value})
    assert (error.value.status, error.value.param) == (400, field)
