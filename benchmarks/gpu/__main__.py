"""Checks the GPU back end against the reference and transformers, and times it. See docs/gpu.md.

It runs from a checkout that was never installed, with no Ray, network or model. This file imports only the standard
library, so that it can say what else is missing.
"""

import argparse
import os
import subprocess
import sys
from collections import Counter
from datetime import UTC, datetime
from importlib.util import find_spec
from pathlib import Path

from benchmarks.gpu import goals, kit, results
from benchmarks.gpu.stages import ROOT, Stage, run_stages

FOLDERS = ("cli", "router", "cluster", "workers", "kernels", "core")
HOST_PACKAGES = ("torch", "triton", "transformers")
SECONDS = 450  # for each of the three parts. With this process's own, each is under 8 minutes
STAND_IN_SECONDS = 3600  # the interpreter is slow
OWN_STAGES = {  # the checks that are a stage of their own, and the share of each
    "wide": ("tests/gpu/test_wide.py", 60),
    "replays": ("tests/gpu/test_replays.py", 60),
    "swap": ("tests/gpu/test_swap.py", 40),
    "server": ("tests/gpu/test_server.py", 90),
}
FAMILIES, MIXERS = "tests/gpu/test_families.py", "tests/gpu/test_mixers.py"
NCCL = "tests/gpu/test_shared_gpu.py"
COMPILED = ("tests/kernels/cuda/test_compiled.py", "tests/kernels/cuda/test_null_driver.py")  # they need no GPU


def main() -> int:
    parser = argparse.ArgumentParser(prog="make test-gpu", description=__doc__)
    parser.add_argument("--only", choices=("checks", "speed", "models"))
    parser.add_argument("--stage", action="append", help="run only this stage; may be repeated")
    parser.add_argument("-k", default="", help="run only the checks that match, as in pytest")
    parser.add_argument("--quantize", default="none,int4-128,fp8", help="the schemes to time (default: %(default)s)")
    parser.add_argument("--out", type=Path, default=ROOT / "build/gpu", help="the folder that results are added to")
    parser.add_argument("--seconds", type=float, help=f"for each part (default: {SECONDS})")
    options = parser.parse_args()
    parts = {"checks": checks(options.k), "speed": speed(options.quantize.split(",")), "models": models(options.k)}
    parts = {name: stages for name, stages in parts.items() if options.only in (None, name)}
    names = [stage.name for stages in parts.values() for stage in stages]
    if unknown := set(options.stage or ()) - set(names):
        parser.error(f"there is no stage {', '.join(sorted(unknown))}. Use one of {', '.join(names)}")

    prepare_environment(options.out)
    os.environ[results.STAGE] = "host"
    if subprocess.run([sys.executable, "-m", "benchmarks.gpu.speed", "describe"], cwd=ROOT).returncode:
        return 1
    seconds = options.seconds or (STAND_IN_SECONDS if os.environ.get("SHARDLINE_EMULATED_GPUS") else SECONDS)
    outcomes: dict[str, str] = {}
    for stages in parts.values():
        outcomes |= run_stages([stage for stage in stages if stage.name in (options.stage or names)], seconds)
    optional = {stage.name for stages in parts.values() for stage in stages if stage.optional}
    return summarize(outcomes, optional)


def checks(pattern: str) -> list[Stage]:
    """Most checks spend their time compiling, so they run side by side. The rest measure memory or take every GPU."""
    apart = [*(path for path, _ in OWN_STAGES.values()), FAMILIES, MIXERS, NCCL, *COMPILED]
    suite = ["tests/gpu", "tests/kernels/cuda", *(f"--ignore={path}" for path in apart)]
    return [
        *(Stage(name, share, pytest(1, pattern, path)) for name, (path, share) in OWN_STAGES.items()),
        Stage("memory", 40, pytest(1, pattern, "tests/gpu", "-m", "whole_gpu")),
        Stage("suite", 210, pytest(12, pattern, *suite, "-m", "not whole_gpu")),
        Stage("nccl", 40, pytest(1, pattern, NCCL), optional=True),
    ]


def speed(schemes: list[str]) -> list[Stage]:
    return [
        *(timing("llama", 75, scheme) for scheme in schemes),
        timing("kernels", 45),
        timing("launches", 25),
        timing("transformers", 25),
        timing("experts", 60),
        timing("sweep", 70),
    ]


def models(pattern: str) -> list[Stage]:
    """Checks every family, and then checks and times the recurrent and latent ones at their real widths."""
    return [
        Stage("families", 200, pytest(12, pattern, FAMILIES)),
        Stage("wide-mixers", 150, pytest(4, pattern, MIXERS)),
        timing("mixers", 100),
    ]


def pytest(most_workers: int, pattern: str, *arguments: str) -> list[str]:
    plugins = ["-pxdist.plugin", "-ppytest_timeout", "-pbenchmarks.gpu.pytest_results", "-pno:cacheprovider"]
    workers = min(max(len(os.sched_getaffinity(0)) * 3 // 4, 2), most_workers)
    options = ["-q", "--tb=short", *plugins, f"-n{workers}", "--max-worker-restart=99"]
    return ["-m", "pytest", *options, *arguments, "-k", pattern]


def timing(name: str, share: float, *arguments: str) -> Stage:
    return Stage("-".join([name, *arguments]), share, ["-m", "benchmarks.gpu.speed", name, *arguments])


def prepare_environment(out: Path) -> None:
    """For every stage. It exits if a package is missing."""
    paths = [str(path) for path in (ROOT, *(ROOT / folder for folder in FOLDERS), kit.folder())]
    sys.path += paths
    if missing := [name for name in HOST_PACKAGES if not find_spec(name)]:
        sys.exit(f"{sys.executable} lacks {', '.join(missing)}. Name a Python that has them: make test-gpu PYTHON=...")
    if missing := [package for name, package in kit.PACKAGES.items() if not find_spec(name)]:
        _, python, machine = kit.folder().name.replace("python", "-").split("-")
        sys.exit(
            f"{sys.executable} lacks {', '.join(missing)}. Where there is a network, run\n"
            f'  make gpu-kit ARGS="--python {python} --machine {machine}"\n'
            f"and bring {kit.KITS.name}/ here with the checkout."
        )
    out.mkdir(parents=True, exist_ok=True)
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [*paths, os.environ.get("PYTHONPATH")]))
    os.environ |= {results.FOLDER: str(out.absolute()), results.RUN: datetime.now(UTC).isoformat()}
    os.environ |= {"HF_HUB_OFFLINE": "1", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}  # the host's plugins could be anything
    os.environ.pop("PYTEST_XDIST_WORKER", None)  # if a test started this run, a stage is still no worker of that one
    if os.environ.get("SHARDLINE_EMULATED_GPUS"):
        os.environ["TRITON_INTERPRET"] = "1"


def summarize(outcomes: dict[str, str], optional: set[str]) -> int:
    found = results.of_this_run()
    print("== summary")
    for name, outcome in outcomes.items():
        tests = [result for result in found if result["stage"] == name and result["kind"] == "test"]
        counts = "".join(f", {count} {how}" for how, count in Counter(test["outcome"] for test in tests).items())
        print(f"{name}: {outcome}{' (allowed)' * (name in optional and outcome != 'passed')}{counts}")
        for test in [test for test in tests if test["outcome"] == "failed"][:20]:
            print(f"  {test['test']}")
    os.environ[results.STAGE] = "summary"
    goals.report(found)
    needed = {outcome for name, outcome in outcomes.items() if name not in optional}
    passed = needed <= {"passed", "skipped"} and "passed" in outcomes.values()
    print(f"{'Passed' if passed else 'FAILED'}. The results and the log are in {results.folder()}")
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
