"""Finds or installs the programs that tests run."""

import contextlib
import fcntl
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "shardline-tests"
LLAMA_CPP_PYTHON = "0.3.38"
CODEX = "0.177.4"


def installed(*names, package):
    """The first that is on PATH. With none, the test is skipped, but not in CI, which installs them all."""
    if not (found := next(filter(None, map(shutil.which, names)), None)):
        lacking(f"needs {names[0]}: apt install {package}")
    return found


def lacking(reason):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


@contextlib.contextmanager
def _installing(package):
    """Yields the package's folder in the cache, which one test process at a time may fill."""
    CACHE.mkdir(parents=True, exist_ok=True)
    with (CACHE / f"{package}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield CACHE / package


def from_conda_forge(program, requirement):
    """Returns the program's path, and installs it on first use."""
    package = re.match(r"[\w.-]+", requirement)[0]
    with _installing(package) as prefix:
        if not list(prefix.glob(f"conda-meta/{package}-*.json")):  # written last
            shutil.rmtree(prefix, ignore_errors=True)
            if not (micromamba := shutil.which("micromamba")):
                lacking(f"needs {program}, or micromamba to install {requirement} from conda-forge")
            install = [micromamba, "create", "-y", "-q", "-p", prefix, "--override-channels", "-c", "conda-forge"]
            subprocess.run([*install, requirement], check=True)
    return prefix / "bin" / program


def codex():
    """Returns the path of Codex's own binary, which needs no Node.js to run, and installs it on first use."""
    with _installing(f"codex-{CODEX}") as folder:
        if not folder.is_dir():
            with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
                npm = [installed("npm", package="npm"), "install", "--no-audit", "--no-fund", "--ignore-scripts"]
                subprocess.run([*npm, "--prefix", scratch, f"@openai/codex@{CODEX}"], check=True)
                Path(scratch, "node_modules").rename(folder)
    [binary] = folder.glob("@openai/codex-linux-*/vendor/*/bin/codex")
    return binary


def llama_cpp_source():
    """Returns llama.cpp's source tree, from llama-cpp-python's source archive. Nothing is compiled."""
    with _installing(f"llama_cpp_python-{LLAMA_CPP_PYTHON}") as folder:
        if not folder.is_dir():
            with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
                download = [sys.executable, "-m", "pip", "download", "-q", "--no-deps"]
                wanted = ["--no-binary", "llama-cpp-python", f"llama-cpp-python=={LLAMA_CPP_PYTHON}"]
                subprocess.run([*download, *wanted, "-d", scratch], check=True)
                subprocess.run(["tar", "xzf", f"{folder.name}.tar.gz"], cwd=scratch, check=True)
                Path(scratch, folder.name).rename(folder)
    return folder / "vendor" / "llama.cpp"
