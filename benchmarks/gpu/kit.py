"""`make gpu-kit`: gathers what a GPU host with no network may lack, beyond torch, Triton and transformers."""

import argparse
import platform
import shutil
import subprocess
import sys
from pathlib import Path

KITS = Path(__file__).parents[2] / ".gpu-kit"
# By the name that each is imported under. All that they need is here too, or comes with transformers.
PACKAGES = {
    "msgspec": "msgspec",
    "llguidance": "llguidance",
    "gguf": "gguf",
    "msgpack": "msgpack",
    "PIL": "pillow",
    "psutil": "psutil",
    "pytest": "pytest",
    "pluggy": "pluggy",
    "iniconfig": "iniconfig",
    "pytest_timeout": "pytest-timeout",
    "xdist": "pytest-xdist",
    "execnet": "execnet",
}
GLIBC_MINORS = range(5, 32)  # pip takes only the platforms that it is given, and llguidance's is manylinux_2_31


def folder(python: str = "{}.{}".format(*sys.version_info), machine: str = platform.machine()) -> Path:
    """A kit's compiled modules suit one Python and one kind of processor."""
    return KITS / f"python{python}-{machine}"


def main() -> int:
    parser = argparse.ArgumentParser(prog="make gpu-kit", description=__doc__)
    parser.add_argument("--python", default="3.12", help="the host's version of Python (default: %(default)s)")
    parser.add_argument("--machine", default="x86_64", choices=("x86_64", "aarch64"), help="the host's processor")
    options = parser.parse_args()
    kit = folder(options.python, options.machine)
    if kit.parent != KITS:
        parser.error(f"--python takes a version such as 3.12, not {options.python}")
    tags = ["manylinux2014", *(f"manylinux_2_{minor}" for minor in GLIBC_MINORS)]
    command = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile", "--only-binary=:all:"]
    command += [f"--python-version={options.python}", *(f"--platform={tag}_{options.machine}" for tag in tags)]
    shutil.rmtree(kit, ignore_errors=True)
    if status := subprocess.run([*command, f"--target={kit}", *PACKAGES.values()]).returncode:
        return status
    size = sum(file.stat().st_size for file in kit.rglob("*") if file.is_file())
    print(
        f"{kit} holds {size / 2**20:.0f} MiB. Copy it to the GPU host with the checkout, and run make test-gpu there."
    )
    return 0


if __name__ == "__main__":
    sys.exit(main())
