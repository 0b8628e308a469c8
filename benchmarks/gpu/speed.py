"""The stages of `make test-gpu` that measure. Each runs as a process of its own: python -m benchmarks.gpu.speed NAME"""

import os
import platform
import sys
from importlib import import_module
from importlib.metadata import version

from benchmarks.gpu import results

# Other stages have a module of their own.
MODULES = {"llama": "models", "experts": "models", "mixers": "models", "transformers": "baseline"}


def describe() -> None:
    from shardline_kernels.cuda.device import open_device
    from shardline_kernels.gpu import count_gpus

    if not (gpus := count_gpus()):
        sys.exit(
            f"The torch of {sys.executable} finds no GPU. Name a Python with a CUDA build: make test-gpu PYTHON=...\n"
            "To try the stages on stand-ins for GPUs, set SHARDLINE_EMULATED_GPUS=2."
        )
    device = open_device()
    results.report(
        "host",
        gpu=device.model,
        gpus=gpus,
        **device.activate()._asdict(),
        memory_gib=device.memory()[1] / 2**30,
        cores=len(os.sched_getaffinity(0)),
        python=platform.python_version(),
        **{name: version(name) for name in ("torch", "triton", "transformers")},
    )


def main(name: str, *arguments: str) -> None:
    if name == "describe":
        describe()
        return
    if name == "launches":  # its GPU is neither real nor interpreted, and Triton reads this as it is imported
        for variable in ("TRITON_INTERPRET", "SHARDLINE_EMULATED_GPUS"):
            os.environ.pop(variable, None)
    getattr(import_module(f"benchmarks.gpu.{MODULES.get(name, name)}"), f"time_{name}")(*arguments)


if __name__ == "__main__":
    main(*sys.argv[1:])
