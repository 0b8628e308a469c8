"""A small disk that really fills."""

import contextlib
import errno
import subprocess

import pytest


@contextlib.contextmanager
def small_disk(folder, size):
    """Mounts a tmpfs of `size` bytes at a new folder, or skips the test if this user may not."""
    folder.mkdir()
    mounted = subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={size}", "none", folder], capture_output=True)
    if mounted.returncode:
        pytest.skip("mounting a small disk needs root")
    try:
        yield folder
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)


def fill(disk):
    """Takes every free byte, and returns the file that holds them."""
    with pytest.raises(OSError) as raised, (filler := disk / "filler").open("ab", buffering=0) as file:
        while True:
            file.write(bytes(4096))
    assert raised.value.errno == errno.ENOSPC
    return filler
