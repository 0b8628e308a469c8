"""`make test-gpu`'s script, on a stand-in for a GPU and in a Python that lacks what a bare GPU host lacks."""

import os
import re
import subprocess
import sys
from pathlib import Path

ABSENT = ["ray", "shardline_kernels.cpu._native", "tensorizer", "boto3", "botocore", "cryptography", "openai"]
ABSENT += ["requests", "urllib3", "sentencepiece", "uvloop"]


def run(tmp_path, absent, *arguments):
    (tmp_path / "sitecustomize.py").write_text(f"import sys\nsys.modules.update(dict.fromkeys({absent!r}))")
    environment = os.environ | {"SHARDLINE_EMULATED_GPUS": "1", "PYTHONPATH": str(tmp_path)}
    command = [sys.executable, "-m", "benchmarks.gpu", *arguments]
    return subprocess.run(command, env=environment, cwd=Path(__file__).parents[2], capture_output=True, text=True)


def test_it_checks_and_then_times_beside_transformers(tmp_path):
    result = run(tmp_path, ABSENT, "-k", "with_no_logits", "--quantize", "int4-128")
    assert result.returncode == 0, result.stdout + result.stderr
    assert "1 passed" in result.stdout
    rows = re.findall(r"(int4-128|transformers) +│ (decode|prefill) .*?│ [\d,.]+ +│ (?:\d+% of )?(\w*)", result.stdout)
    assert rows == [
        ("int4-128", "decode", "bandwidth"),
        ("int4-128", "prefill", "matmul"),
        ("transformers", "decode", ""),
        ("transformers", "prefill", ""),
    ]


def test_it_says_how_to_supply_a_missing_package(tmp_path):
    result = run(tmp_path, ["msgspec"])
    assert result.returncode == 1
    assert re.search(r"pip install --target build/extra --python-version 3\.\d+ .* msgspec\n", result.stderr)
