"""How a path is chosen, on a device whose clock the paths set."""

import pytest
import torch

from shardline_kernels.cuda.autotune import Autotuner
from shardline_kernels.cuda.device import EmulatedDevice


class Clocked(EmulatedDevice):
    def __init__(self, model="A"):
        self.model, self.calls, self.seconds = model, [], 0.0

    def path(self, name, seconds, factor=2.0, error=None):
        def run(x):
            self.calls.append(name)
            if error:
                raise error
            self.seconds = seconds
            return x * factor

        return run

    def time(self, work):
        work()
        return self.seconds


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))


def warm_up(device, paths):
    autotuner = Autotuner()
    with autotuner.measuring(device):
        assert autotuner.run("op", paths, torch.ones(64)).tolist() == pytest.approx([2] * 64, rel=0.02)
    return autotuner


def test_the_fastest_path_wins_unless_it_is_refused_or_wrong():
    device = Clocked()
    paths = {
        "default": device.path("default", 3.0),
        "close": device.path("close", 2.0, factor=2.02),
        "wrong": device.path("wrong", 1.0, factor=2.5),
        "nan": device.path("nan", 1.0, factor=torch.nan),
        "refused": device.path("refused", 1.0, error=RuntimeError("no kernel")),
    }
    autotuner = warm_up(device, paths)
    assert autotuner.results["op"] == {
        "default": 3.0,
        "close": 2.0,
        "wrong": "wrong: its relative error is 0.25",
        "nan": "wrong: its relative error is nan",
        "refused": "refused: no kernel",
    }
    device.calls.clear()
    autotuner.run("op", paths, torch.ones(3))
    autotuner.run("an op that the warmup missed", paths, torch.ones(3))
    autotuner.run("op", {name: paths[name] for name in ("default", "wrong")}, torch.ones(3))
    assert device.calls == ["close", "default", "default"]


def test_a_later_start_on_the_same_model_of_gpu_measures_nothing():
    for model, seconds, winner, measures in [
        ("A", 1.0, "other", True),
        ("A", 9.0, "other", False),
        ("B", 9.0, "default", True),
    ]:
        device = Clocked(model)
        warm_up(device, {"default": device.path("default", 3.0), "other": device.path("other", seconds)})
        assert (device.calls[-1], len(device.calls) > 1) == (winner, measures)


def test_a_lack_of_memory_is_not_remembered_as_a_refusal():
    device = Clocked()
    default = {"default": device.path("default", 3.0)}
    with pytest.raises(torch.OutOfMemoryError):
        warm_up(device, default | {"other": device.path("other", 1.0, error=torch.OutOfMemoryError())})
    warm_up(device, default | {"other": device.path("other", 1.0)})
    assert device.calls[-1] == "other"
