import gc
import os
import shutil

import pytest

gc.disable()  # until the tests are collected: it would walk the libraries again and again while they are imported

import torch  # noqa: E402

# Several tests run at once, so a library's idle threads would spin on cores that others need.
torch.set_num_threads(1)
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it as it is imported, which transformers does

# Session fixtures that cost too much for each worker to make its own, and the group of the files that use each.
COSTLY = {"server": "servers", "tiny_server": "servers", "wheel": "wheel"}
# These take long, and would leave the other workers idle if they came late.
LONGEST = ("test_nodes.py", "test_compiled.py", "test_install.py", "test_real_experts.py", "test_smolvlm.py")


@pytest.fixture(scope="session", autouse=True)
def state_home(tmp_path_factory):
    """Keeps generated keys and stored responses out of the real home."""
    os.environ["XDG_STATE_HOME"] = str(tmp_path_factory.mktemp("state"))


@pytest.fixture(scope="session", autouse=True)
def start_cache(tmp_path_factory):
    """Gives the tests a start cache of their own, which grows too large to leave behind."""
    os.environ["SHARDLINE_START_CACHE"] = folder = str(tmp_path_factory.mktemp("start"))
    yield
    shutil.rmtree(folder, ignore_errors=True)


@pytest.fixture(scope="session")
def wheel(tmp_path_factory):
    from wheels import build_wheel

    return build_wheel(tmp_path_factory.mktemp("wheel"))


def costly_groups(item):
    found = item._fixtureinfo.name2fixturedefs
    return [group for name, group in COSTLY.items() if name in found and found[name][-1].scope == "session"]


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """One worker takes a whole file, and all the files that share a costly fixture."""
    items.sort(key=lambda item: item.path.name not in LONGEST)
    if config.pluginmanager.hasplugin("xdist"):
        groups = {item.path: group for item in items for group in costly_groups(item)}
        for item in items:
            name = groups.get(item.path, f"{item.path.parent.name}.{item.path.stem}")
            item.add_marker(pytest.mark.xdist_group(name))


def pytest_collection_finish():
    gc.collect()
    gc.freeze()
    gc.enable()
