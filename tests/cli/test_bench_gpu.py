"""`make test-gpu`'s script, on a stand-in for a GPU and in a Python that lacks what a bare GPU host lacks."""

import json
import os
import subprocess
import sys
from pathlib import Path

import psutil

from benchmarks.gpu import kit, results
from benchmarks.gpu.stages import Stage, run_stages
from serving import alive, wait_until
from shardline_kernels.cuda.kernels import tiles
from shardline_kernels.cuda.kernels.layout import QuantFormat

ABSENT = ["ray", "shardline_kernels.cpu._native", "tensorizer", "boto3", "botocore", "cryptography", "openai"]
ABSENT += ["requests", "urllib3", "sentencepiece", "uvloop", "aiohttp", "matplotlib", "hypothesis", "yarl"]


def run(tmp_path, absent, *arguments):
    (tmp_path / "sitecustomize.py").write_text(f"import sys\nsys.modules.update(dict.fromkeys({absent!r}))")
    environment = os.environ | {"SHARDLINE_EMULATED_GPUS": "1", "PYTHONPATH": str(tmp_path), "PYTEST_XDIST_WORKER": "a"}
    command = [sys.executable, "-m", "benchmarks.gpu", "--out", tmp_path / "out", *arguments]
    return subprocess.run(command, env=environment, cwd=Path(__file__).parents[2], capture_output=True, text=True)


def test_it_checks_and_then_times_and_sweeps(tmp_path, monkeypatch):
    stages = ["suite", "llama-int4-128", "kernels", "transformers", "experts", "sweep"]
    result = run(tmp_path, ABSENT, "-k", "with_no_logits", *(f"--stage={stage}" for stage in stages))
    assert result.returncode == 0, result.stdout + result.stderr
    assert "suite: passed, 1 passed" in result.stdout
    found = [json.loads(line) for line in (tmp_path / "out/results.jsonl").read_text().splitlines()]
    assert [(each["stage"], each["outcome"]) for each in found if each["kind"] == "stage"] == [
        (stage, "passed") for stage in stages
    ]

    def of(stage, kind):
        return [each for each in found if (each["stage"], each["kind"]) == (stage, kind)]

    assert all(
        each["host_ms"] > 0 < each["gpu_ms"] for each in of("llama-int4-128", "decode") + of("experts", "prefill")
    )
    assert [len(of("llama-int4-128", kind)) for kind in ("decode", "prefill", "arrivals")] == [2, 1, 1]
    assert [len(of("transformers", kind)) for kind in ("decode", "prefill")] == [3, 1]
    assert all(each["ours_us"] > 0 for each in of("kernels", "kernel")) and len(of("kernels", "kernel")) > 20

    # The sweep's table, once committed, decides the tiles of that kind of GPU.
    monkeypatch.setattr(tiles, "SWEPT", tmp_path / "out/stand-in-tiles.json")
    monkeypatch.setattr(tiles, "_swept_tiles", tiles._swept_tiles.__wrapped__)
    target, [best, *_] = tiles.Target(None, False, (8, 0), 108, 166_912, 0), of("sweep", "tile")
    assert target.swept(tiles.matmul_key(QuantFormat(4, False, 128, "float16"), 5)) == tuple(best["best"])


def test_it_says_how_to_supply_a_missing_package(tmp_path):
    result = run(tmp_path, ["msgspec"])
    assert result.returncode == 1
    assert (
        f'lacks msgspec. Where there is a network, run\n  make gpu-kit ARGS="--python 3.{sys.version_info.minor} '
        in result.stderr
    )


def test_the_kit_is_small_and_built_for_the_hosts_python(tmp_path, monkeypatch):
    monkeypatch.setattr(kit, "KITS", tmp_path)
    monkeypatch.setattr(sys, "argv", ["kit"])
    assert kit.main() == 0
    [folder] = tmp_path.iterdir()
    assert all(list(folder.glob(f"{name}*")) for name in kit.PACKAGES)
    assert list(folder.glob("msgspec/_core.cpython-312-x86_64-*.so"))
    pillow = sum(file.stat().st_size for name in ("PIL", "pillow.libs") for file in (folder / name).rglob("*"))
    assert sum(file.stat().st_size for file in folder.rglob("*")) - pillow < 20 << 20 and pillow < 24 << 20


def test_a_stage_that_fails_or_hangs_loses_no_result_and_stops_no_other(tmp_path, monkeypatch):
    for name, value in {results.FOLDER: str(tmp_path), results.RUN: "now", results.STAGE: ""}.items():
        monkeypatch.setenv(name, value)
    start = "import os, subprocess, time; from benchmarks.gpu.results import report; "
    child = "report('child', pid=subprocess.Popen(['sleep', '600']).pid); "
    stages = [
        Stage("hangs", 10, ["-c", start + child + "time.sleep(600)"]),
        Stage("crashes", 300, ["-c", start + child + "os._exit(3)"]),
        Stage("passes", 300, ["-c", start + "report('figure', value=1.5)"]),
    ]
    assert run_stages(stages, 610) == {"hangs": "timed out", "crashes": "failed", "passes": "passed"}
    found = results.of_this_run()
    assert [each["kind"] for each in found] == ["child", "stage", "child", "stage", "figure", "stage"]
    assert "most recent call first" in (tmp_path / "log.txt").read_text()  # where it hung
    pids = [each["pid"] for each in found if each["kind"] == "child"]
    wait_until(lambda: not any(alive(process) for process in psutil.process_iter() if process.pid in pids))
