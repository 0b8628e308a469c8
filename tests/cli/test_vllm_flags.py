"""A vLLM command line or config file, up to the settings that the server is given."""

import shlex

import click
import pytest

from shardline.inputs.vllm_flags import vllm_flags
from shardline.main import serve
from shardline_core.settings import ServeSettings


def parse(line):
    context = serve.make_context("serve", shlex.split(line))
    context.params.pop("download_dir")
    return ServeSettings(**context.params), vllm_flags(context).notices


def refusal(line):
    with pytest.raises(click.UsageError) as error:
        parse(line)
    return [each.strip() for each in error.value.format_message().splitlines()]


@pytest.mark.parametrize(
    ("line", "settings"),
    [
        ("m -tp 2 -dp 3 --max_model_len 8k", {"tp": 2, "replicas": "3", "max_model_len": 8000}),
        ("--model m --tensor_parallel_size=4 --max-model-len=32K", {"tp": 4, "max_model_len": 32768}),
        ("--model=m --data-parallel-size 2 --max-model-len 25.6k", {"replicas": "2", "max_model_len": 25600}),
        ("--trust-remote-code m --max-model-len -1 --seed 7", {"seed": 7}),
        ("m --max-model-len auto --generation-config vllm --load-format runai_streamer -q awq_marlin", {}),
        ("m --quantization fp8 --generation-config auto", {"quantize": "fp8", "generation_config": "auto"}),
        ("m -O3 -cc.mode=3 --limit-mm-per-prompt.image 0 --cudagraph-capture-sizes 1 2 4 -pp 1", {}),
        ("m --no-enforce-eager --no-async-scheduling --no-skip-tokenizer-init --max-num-batched-tokens 131072", {}),
        ("m --max-num-batched-tokens 128K", {}),
        ("m -tp 8 -pp 2", {"tp": 8, "pp": 2}),
        ("m --kv-cache-dtype fp8_e4m3 --calculate-kv-scales", {"kv_dtype": "fp8"}),
        ("m --kv_cache_dtype=FP8_E5M2", {"kv_dtype": "fp8"}),
        ("m --kv-cache-dtype bfloat16 --kv-offloading-size 8 --kv-offloading-backend native", {"kv_host_gb": 8}),
        ("m --served-model-name a b --served-model-name c,d", {"served_model_name": ("a", "b", "c,d")}),
        ("--served-model-name a m", {"served_model_name": ("a",)}),
        ("--served-model-name a b --model m", {"served_model_name": ("a", "b")}),
        ("m --enable-lora --lora-modules a=x b=y --max-lora-rank 64", {"adapters": "a=x,b=y"}),
        ("""m --lora-modules '{"name": "a", "path": "x", "base_model_name": "m"}' b=y""", {"adapters": "a=x,b=y"}),
        (
            "m --hf-overrides.rope.factor 4 --hf-overrides.rope.type=yarn",
            {"hf_overrides": {"rope": {"factor": 4, "type": "yarn"}}},
        ),
        ("m --api-key --se_cret --revision a_b.c", {"api_key": "--se_cret", "revision": "a_b.c"}),
        ("--ssl-keyfile k --ssl-certfile c -- m", {"ssl_keyfile": "k", "ssl_certfile": "c"}),
    ],
)
def test_a_command_line_works_as_it_is(line, settings, monkeypatch):
    monkeypatch.delenv("SHARDLINE_API_KEY", raising=False)
    assert parse(line)[0] == ServeSettings(model="m", **settings)


def test_flags_that_ask_for_what_always_happens_get_one_notice():
    _, notices = parse("m --enable-prefix-caching --enable-lora --enable-lora --tool-call-parser hermes")
    assert notices == [
        "Ignoring --enable-prefix-caching, --enable-lora: Shardline always does this",
        "Ignoring --tool-call-parser: the chat template decides this",
    ]


def test_all_that_cannot_be_served_is_reported_at_once_and_without_keys():
    lines = refusal(
        "m --cpu-offload-gb 2 --kv-transfer-config {} --hf-token secret --uds /a --no-enable-prefix-caching "
        "--api-key secret secret2 --max-model-length 4 --api-kye secret --dtype int3"
    )
    starts = ["--cpu-offload-gb 2 is not", "--kv-transfer-config is not", "--hf-token is not", "No such option: --uds."]
    starts += ["--no-enable-prefix-caching is not", "No such option: --max-model-length.", "No such option: --api-kye."]
    starts += ["--api-key takes one key", "Invalid value for '--dtype'"]
    assert [line[: len(start)] for line, start in zip(lines, starts, strict=True)] == starts
    assert "secret" not in "".join(lines)


@pytest.mark.parametrize("flag", ["--ssl-ciphers", "--master-port", "--tokenizer-pool-size", "--root-path", "-r"])
def test_a_flag_with_another_meaning_is_never_suggested(flag):
    assert refusal(f"m {flag} 1") == [f"No such option: {flag}. --help lists the flags."]


def test_a_slip_of_one_letter_gets_the_flag_that_was_meant():
    assert refusal("m --quantise int8") == ["No such option: --quantise. Did you mean --quantize?"]


def test_a_config_file_works_as_it_is(tmp_path):
    (file := tmp_path / "vllm.yaml").write_text(
        "model: m\ntensor_parallel_size: 2\nmax-model-len: 8K\nserved-model-name: [a, b]\ntrust-remote-code: true\n"
        "enable-chunked-prefill: false\ncompilation-config: {mode: 3}\nuvicorn-log-level: info\nquantization: awq\n"
    )
    settings, notices = parse(f"--config {file}")
    assert settings == ServeSettings(model="m", tp=2, max_model_len=8192, served_model_name=("a", "b"))
    assert len(notices) == 4
    file.write_text("enable-prefix-caching: false\nspeculative-config: {method: ngram}\n")
    assert [line.partition(" is not")[0] for line in refusal(f"--cpu-offload-gb 2 --config {file}")] == [
        "--cpu-offload-gb 2",
        f"{file}, line 1: --no-enable-prefix-caching",
        f"{file}, line 2: --speculative-config",
    ]
