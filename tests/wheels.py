"""The one build that the tests make. It shows that a wheel is whole, and holds the emulated AVX-512 and AMX kernels."""

import shutil
import subprocess
import sys
from pathlib import Path

from shardline_kernels.backends import available_backends

ROOT = Path(__file__).parents[1]
EMULATES_AVX512 = "cpu-avx2" in available_backends() and "cpu-avx512-amx" not in available_backends()


def build_wheel(folder):
    """From a git URL. Its kernels are not optimized, which would take most of the time: the installed ones are."""
    repository = folder / "repository"
    shutil.copytree(
        ROOT,
        repository,
        ignore=shutil.ignore_patterns(".git", ".venv", ".*_cache", "__pycache__", "build", ".hypothesis"),
    )
    git = ["git", "-C", repository, "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for arguments in (["init"], ["add", "."], ["commit", "-m", "snapshot"]):
        subprocess.run([*git, *arguments], check=True, stdout=subprocess.DEVNULL)
    definitions = ["CMAKE_CXX_FLAGS_RELEASE=-O0 -DNDEBUG"]
    definitions += [f"SHARDLINE_EMULATION={ROOT / 'tests/kernels/emulated'}"] * EMULATES_AVX512
    command = [sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", folder, f"git+file://{repository}"]
    subprocess.run([*command, *(f"--config-settings=cmake.define.{each}" for each in definitions)], check=True)
    shutil.rmtree(repository)
    [wheel] = folder.glob("*.whl")
    return wheel
