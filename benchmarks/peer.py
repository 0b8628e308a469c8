"""llama.cpp: its files, and the settings that are worth trying on each workload."""

import contextlib
import os
import shutil
from collections.abc import Sequence
from pathlib import Path

from msgspec import Struct

from benchmarks.script import cores
from benchmarks.servers import Server, start
from shardline.bench.workloads import Workload
from shardline_core.errors import SetupError

GUIDE = 'See "Building the peer" in docs/bench.md.'


class Setting(Struct, frozen=True):
    flash_attention: bool
    slots: int

    @property
    def flags(self) -> list[str]:
        return ["-fa", "on" if self.flash_attention else "off", "-np", str(self.slots)]


def candidates(workload: Workload, exhaustive: bool) -> list[Setting]:
    """Slots do not share a prefix, so a slot for each user would prefill it once for each."""
    users = workload.users or 1
    slots = {1, users} if exhaustive else {1 if workload.shared_len else users}
    return [Setting(flash_attention, count) for count in sorted(slots) for flash_attention in (True, False)]


def find_server(folder: Path | None) -> Path:
    if found := shutil.which("llama-server", path=folder):
        return Path(found).absolute()
    raise SetupError(
        f"llama-server is not in {folder or 'PATH'}. Build llama.cpp for this processor, and name the folder of "
        f"its programs with LLAMA_BIN= or --llama-bin. {GUIDE}"
    )


def find_gguf(folder: Path | None, model: str, file_type: str) -> Path:
    name = f"{Path(model).name}-{file_type}.gguf"
    for path in folder.glob("*") if folder else ():
        if path.name.lower() == name.lower():
            return path.absolute()
    raise SetupError(
        f"{name} is {f'not in {folder}' if folder else 'needed'}. Make it with llama.cpp's convert_hf_to_gguf.py and "
        f"llama-quantize, and name its folder with GGUF_DIR= or --gguf-dir. {GUIDE}"
    )


def start_peer(
    program: Path, gguf: Path, setting: Setting, workloads: Sequence[Workload], extra_flags: Sequence[str]
) -> contextlib.AbstractContextManager[Server]:
    slot_tokens = max(workload.prompt_len + workload.output_len for workload in workloads) + 16
    context = setting.slots * (slot_tokens + -slot_tokens % 256)
    command = [str(program), "-m", str(gguf), "-t", str(cores()), "-c", str(context), *setting.flags]
    # It would save each finished prompt's KV to host memory, which costs time and cannot help with new prompts.
    command += ["--cache-ram", "0", *extra_flags]
    libraries = [str(program.parent), str(program.parent.parent / "lib"), os.environ.get("LD_LIBRARY_PATH")]
    name = " ".join(["llama-server", *setting.flags])
    return start(name, command, {"LD_LIBRARY_PATH": os.pathsep.join(filter(None, libraries))})
