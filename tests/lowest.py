"""`make test-lowest`: runs pytest on the lowest version that pyproject.toml allows of each dependency.

The floors go into an environment of their own, which takes all else from this one. That includes what constraints.txt
pins, since another torch would bring gigabytes of CUDA.
"""

import site
import subprocess
import sys
import tomllib
import venv
from pathlib import Path

ROOT = Path(__file__).parents[1]
FOLDER = ROOT / "build/lowest"


def floors():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    pinned = {line.partition("==")[0] for line in (ROOT / "constraints.txt").read_text().splitlines()}
    for line in project["dependencies"] + project["optional-dependencies"]["grpc"]:
        name, has_floor, rest = line.partition(">=")
        if has_floor and name not in pinned:
            yield f"{name}=={rest}"


def main():
    venv.create(FOLDER, symlinks=True)
    [packages] = FOLDER.glob("lib/*/site-packages")
    (packages / "rest.pth").write_text(f"import site; site.addsitedir({site.getsitepackages()[0]!r})\n")
    _, script = Path(sys.executable).with_name("shardline").read_text().split("\n", 1)
    (FOLDER / "bin/shardline").write_text(f"#!{FOLDER}/bin/python\n{script}")
    (FOLDER / "bin/shardline").chmod(0o755)
    module = [FOLDER / "bin/python", "-m"]
    # Some test tools ask for more than a floor, which says nothing about Shardline. The floors must suit each other.
    install = ["pip", "install", "--quiet", "--no-compile", "--no-warn-conflicts", "--only-binary=:all:", *floors()]
    # The newer versions behind the floors may announce plugins that the floors lack.
    test = ["pytest", "--disable-plugin-autoload", "-p", "xdist", "-p", "timeout", *sys.argv[1:]]
    return subprocess.call([*module, *install]) or subprocess.call([*module, *test])


if __name__ == "__main__":
    sys.exit(main())
