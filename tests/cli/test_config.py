"""`shardline serve --config`, up to the settings that the server is given."""

import json
import re
from pathlib import Path

import pytest
from msgspec.structs import replace

from serving import shardline
from shardline.main import serve
from shardline_core.errors import SetupError
from shardline_core.settings import ServeSettings

CLEAN = """\
# A comment
model: org/model
tp: 2
dtype: float32
replicas: 1:4
enforce-eager: true
api-key: 0123
hf-overrides:
  rope_theta: 1e6
  rope_scaling: {type: linear, factor: 2}
"""
OVERRIDES = {"rope_theta": 1e6, "rope_scaling": {"type": "linear", "factor": 2}}
EXPECTED = ServeSettings(
    model="org/model", tp=2, dtype="float32", replicas="1:4", enforce_eager=True, api_key="0123", hf_overrides=OVERRIDES
)


@pytest.fixture
def file(tmp_path, monkeypatch):
    for name in ("SHARDLINE_API_KEY", "SHARDLINE_ADMIN_KEY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.chdir(tmp_path)
    return Path("my.yaml")


@pytest.fixture
def read(file):
    def read(content, *flags):
        file.write_bytes(content if isinstance(content, bytes) else content.encode())
        params = serve.make_context("serve", [*flags, "--config", str(file)]).params
        return ServeSettings(**{name: value for name, value in params.items() if name != "download_dir"})

    return read


SAVED = {
    "clean": CLEAN,
    "BOM and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "UTF-16": CLEAN.replace("\n", "\r\n").encode("utf-16"),
    "blank lines": "\n---\n" + CLEAN.replace("\n", " \n\t\n\n") + "...\n",
    "tabs": CLEAN.replace("  ", "\t").replace(": ", ":\t").replace("\n", "\t\n"),
    "pasted from a page": CLEAN.replace(" ", "\xa0"),
    "letter case": re.sub(r"(?m)^[\w-]+|float32|true", lambda word: word[0].upper(), CLEAN),
    "underscores and an alias": CLEAN.replace("-", "_").replace("tp:", "tensor_parallel_size:"),
    "names with their dashes": re.sub(r"(?m)^(?=\w)", "--", CLEAN),
    "quotes": re.sub(r"(?m)^(\S+): (\S+)$", "\"\\1\": '\\2'  # why", CLEAN),
    "JSON in a value": CLEAN.partition("hf-")[0] + f"hf-overrides: '{json.dumps(OVERRIDES)}'",
    "empty values": CLEAN + "port:\nthreads: null\nrevision: ~\nadmin-key: null",
}


@pytest.mark.parametrize("form", SAVED)
def test_a_file_reads_the_same_however_it_was_saved(read, form):
    assert read(SAVED[form]) == EXPECTED


def test_values_are_read_as_flags_are_and_not_by_yamls_types(read):
    settings = read("revision: 1.10\nserved-model-name: no\nport: 010\nallow-anonymous: No\nallowed-origins: [a, b]")
    assert settings == ServeSettings(revision="1.10", served_model_name=("no",), port=10, allowed_origins="a,b")
    assert read('{"port": 1,\n "revision": "null"}') == ServeSettings(port=1, revision="null")
    assert read("") == read("# nothing\n---\n") == ServeSettings()


def test_a_flag_overrides_the_environment_which_overrides_the_file(read, monkeypatch):
    assert read(CLEAN, "other", "--tp", "1") == replace(EXPECTED, model="other", tp=1)
    monkeypatch.setenv("SHARDLINE_API_KEY", "environment")
    assert [read(CLEAN).api_key, read(CLEAN, "--api-key", "flag").api_key] == ["environment", "flag"]


def test_the_documented_file_is_read(read):
    [text] = re.findall(r"(?s)```yaml\n(.*?)```", (Path(__file__).parents[2] / "docs/serving.md").read_text())
    assert (read(text).replicas, read(text).hf_overrides) == ("1:4", {"rope_theta": 1e5})


MISTAKES = [
    ("replcas: 2", "'replcas' is not a setting. Did you mean replicas?"),
    ("config: other.yaml", "is not a setting"),
    ("Max_Num_Seqs: 2", "max-running is already set on line 2"),
    ("tp: 0", "tp: 0 is not in the range"),
    ("tp: 1,024", "'1,024' is not a valid integer"),
    ("dtype: int3", "bfloat16"),
    ("prefill-seconds: nan", "not a number"),
    ("enforce-eager: maybe", "boolean"),
    ("replicas: [1, 4]", "takes one value"),
    ("hf-overrides: {a: 1, a: 2}", "'a' is there twice"),
    ("hf-overrides: " + "[" * 2000, "nested more than 16 deep"),
    ("hf-overrides: {a: " + "1" * 5000 + "}", "the number cannot be read"),
    ("quantize: int8;", "remove the ';'"),
    ("tp: 2; port: 1", "remove the ';'|not valid YAML"),
    ("; a comment", "A comment begins with #"),
    ("tp=2", "`name: value`"),
    ("tp:2", "a space after the colon"),
    ("  tp: 2", "indentation"),
    ("[a]: 2", "`name: value`"),
    ("allowed-origins: *", "quotes"),
    ("---", "single document"),
    ("model: \x07", "control character"),
    ("model: caf\udce9", "not UTF-8"),
    ("api-key: 'secret", "not valid YAML"),
    ("api-key: @secret", "quotes"),
    ("api-key: *secret", "anchors"),
    ("api-key: #secret", "api-key is empty"),
    ("api-key: ${secret}", "set SHARDLINE_API_KEY"),
    ("model: !!python/object/apply:os.getcwd []", "tags"),
]


@pytest.mark.parametrize(("line", "words"), MISTAKES, ids=[ascii(line[:30]) for line, _ in MISTAKES])
def test_a_mistake_gets_one_line_that_names_its_line_and_no_key(read, line, words):
    with pytest.raises(SetupError, match=rf"^my.yaml, line 3: .*({words}).*$") as error:
        read(f"\r\nmax-running: 4\r\n{line}\r\nreaders: 1\r\n".encode(errors="surrogateescape"))
    assert "secret" not in str(error.value)


@pytest.mark.parametrize("text", ["tp=2", "tp:2\nport: 1", "; a comment\nport: 1", "- tp: 2", "[serve]\ntp = 2"])
def test_another_kind_of_file_is_refused_at_its_start(read, text):
    with pytest.raises(SetupError, match=r"^my.yaml, line [12]: "):
        read(text)


def test_a_file_that_is_endless_or_missing_is_refused():
    for path, words in (("/dev/zero", "more than 64 KiB"), ("/nowhere.yaml", "cannot be read"), ("/", "directory")):
        with pytest.raises(SetupError, match=words):
            serve.make_context("serve", ["--config", path])


@pytest.mark.parametrize("line", ["replicas: 3:2", "quantize: int3", "host: 0.0.0.0", "api-key: ''", "model: ./none"])
def test_a_value_that_proves_wrong_later_names_its_line_too(file, line):
    file.write_text(f"port: 0\n{line}\n")
    result = shardline("serve", "--config", file)
    assert result.stderr.endswith(f"(my.yaml, line 2, sets {line.partition(':')[0]})\n"), result.stderr


def test_a_list_may_be_repeated_on_the_command_line_or_written_as_one_in_the_file(read):
    assert read("adapters: [a=x, b=y]").adapters == "a=x,b=y"
    assert read("adapters: c=z", "--lora-modules", "a=x", "--adapters", "b=y").adapters == "a=x,b=y"


@pytest.mark.parametrize(("name", "dtype"), [("half", "float16"), ("Half", "float16"), ("float", "float32")])
def test_vllms_names_for_types_work(read, name, dtype):
    assert read(f"dtype: {name}").dtype == read("tp: 1", "--dtype", name).dtype == dtype
    with pytest.raises(SetupError, match=f"device: '{name}' is not one of"):
        read(f"device: {name}")
