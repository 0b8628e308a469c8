"""The peers: their programs and files, and the settings that are worth trying on each workload."""

import contextlib
import os
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from msgspec import Struct

from benchmarks.script import cores
from benchmarks.servers import Server, start
from shardline.bench.workloads import Workload
from shardline_core.errors import SetupError

GUIDE = 'See "Building the peers" in docs/bench.md.'

Peer = Literal["llama-server", "ik_llama.cpp", "OpenVINO"]
MOST_USERS, WHEEL_CONTEXT = 16, 6144  # the peers that come as wheels have one cache for all users, and share prefixes
OPENVINO_TYPES = ("Q4_0", "Q8_0", "Q4_K_M")
DRAFTS = [(), ("--spec-type", "ngram-simple"), ("--spec-type", "ngram-map-k")]


class Setting(Struct, frozen=True):
    """One way to run a peer."""

    peer: Peer
    flags: tuple[str, ...]
    slots: int

    @property
    def name(self) -> str:
        return " ".join([self.peer, *self.flags])


class Programs(Struct, frozen=True):
    llama_server: Path
    llama_flags: Sequence[str]
    python: Path | None  # that has the other peers' wheels


def candidates(peer: Peer, workload: Workload, file_type: str, exhaustive: bool) -> list[Setting]:
    users = workload.users or 1
    if peer == "ik_llama.cpp":
        flash = ("--flash-attention",) if users == 1 else ()  # it aborts on a batch of several sequences
        return [Setting(peer, (*flash, *flags), MOST_USERS) for flags in (("--repack",), ())]
    if peer == "OpenVINO":
        sizes = ("256", "2048") if file_type in OPENVINO_TYPES else ()
        return [Setting(peer, ("--batch-tokens", size), MOST_USERS) for size in sizes]
    # llama-server's slots do not share a prefix, so a slot for each user would prefill it once for each.
    slots = {1, users} if exhaustive else {1 if workload.shared_len else users}
    return [Setting(peer, ("-fa", fa, "-np", str(count)), count) for count in sorted(slots) for fa in ("on", "off")]


def speculating(exhaustive: bool) -> list[Setting]:
    """Returns llama-server's ways to draft with no second model, and with none from an earlier request's reply."""
    plain = [("-fa", fa, "-np", "1") for fa in (("on", "off") if exhaustive else ("off",))]
    return [Setting("llama-server", (*flags, *drafts), 1) for flags in plain for drafts in DRAFTS]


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
    programs: Programs, gguf: Path, setting: Setting, tokens: int
) -> contextlib.AbstractContextManager[Server]:
    """Starts a peer whose cache holds `tokens` for each of its users."""
    if setting.peer != "llama-server":
        command = [str(programs.python), str(Path(__file__).with_name("peer_server.py")), setting.peer, str(gguf)]
        command += ["--threads", str(cores()), "--context", str(WHEEL_CONTEXT), "--users", str(setting.slots)]
        return start(setting.name, [*command, *setting.flags], {})
    program = programs.llama_server
    context = setting.slots * (tokens + 16 + -(tokens + 16) % 256)
    command = [str(program), "-m", str(gguf), "-t", str(cores()), "-c", str(context), *setting.flags]
    # It would save each finished prompt's KV to host memory, which costs time and cannot help with new prompts.
    command += ["--cache-ram", "0", *programs.llama_flags]
    libraries = [str(program.parent), str(program.parent.parent / "lib"), os.environ.get("LD_LIBRARY_PATH")]
    return start(setting.name, command, {"LD_LIBRARY_PATH": os.pathsep.join(filter(None, libraries))})
