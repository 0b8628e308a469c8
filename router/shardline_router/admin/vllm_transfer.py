"""Follows vLLM's weight transfer for one trainer, and has a child process receive the broadcasts."""

import asyncio
import contextlib
import ctypes
import subprocess

import msgspec
from msgspec.structs import replace

from shardline_core.admin.vllm_transfer import ITEM_BYTES, InitInfo, Order, UpdateInfo
from shardline_core.errors import ApiError, invalid, quote
from shardline_kernels.gpu import emulated_gpus
from shardline_router.children import start_child

_RECEIVER = "shardline_workers.rank.vllm_receiver"
_ANSWER_SECONDS = 1800  # since NCCL waits for ever on a trainer that has died


def has_gpu() -> bool:
    """Says whether this host has NVIDIA's driver, without torch."""
    with contextlib.suppress(OSError):
        return bool(emulated_gpus() or ctypes.CDLL("libcuda.so.1"))
    return False


class VllmTransfer:
    """Collects an update from its start to its finish. After any failure the trainer must join again."""

    def __init__(self) -> None:
        self._child: tuple[asyncio.StreamReader, asyncio.StreamWriter, subprocess.Popen[bytes]] | None = None
        self._info: InitInfo | None = None
        self._last = UpdateInfo()
        self._received: int | None = None  # the calls so far of the update that is open
        self._turn = asyncio.Lock()

    async def join(self, info: InitInfo) -> None:
        """Joins a trainer's group, in place of any other."""
        if not has_gpu():
            message = "NCCL needs a GPU on the router's host. Use Client.update_weights, or train an adapter."
            raise ApiError(409, "conflict", message)
        self.close()  # which ends a call that waits for the last trainer
        async with self._turn:
            self.close()
            link, process = start_child(_RECEIVER)
            self._child = *await asyncio.open_connection(sock=link), process
            await self._ask(("join", info, None))
            self._info = info

    async def start(self) -> None:
        """Begins an update, and drops any that was left unfinished."""
        async with self._turn:
            self._require_group()
            await self._ask(("start", None, None))
            self._received = 0

    async def receive(self, update: UpdateInfo) -> None:
        async with self._turn:
            packing, received = self._require_group(), self._require_update()
            update = update if update.names else self._last
            self._received = None  # so that an update which lacks these tensors is never finished
            if not update.names or not len(update.names) == len(update.dtype_names) == len(update.shapes):
                raise invalid("names", "names, dtype_names and shapes must each have an item for every tensor.")
            if unknown := set(update.dtype_names) - ITEM_BYTES.keys():
                raise invalid("dtype_names", f"The dtype {quote(min(unknown))} cannot be received.")
            if update.packed is not None:
                size = update.packed_buffer_size_bytes or packing.packed_buffer_size_bytes
                packing = replace(packing, packed=update.packed, packed_buffer_size_bytes=size)
            await self._ask(("receive", packing, update))
            self._last, self._received = update, received + 1

    async def finish(self) -> str:
        """Ends the update, and returns the handle of its shared memory, which lasts until the next start."""
        async with self._turn:
            received, self._received = self._require_update(), None
            if not received:
                raise invalid(None, "The update has no tensors. Call /update_weights before /finish_weight_update.")
            return await self._ask(("seal", None, None))

    def close(self) -> None:
        if self._child:
            _, writer, process = self._child
            writer.close()
            process.kill()
            asyncio.get_running_loop().run_in_executor(None, process.wait)
        self._child, self._info, self._last, self._received = None, None, UpdateInfo(), None

    def _require_group(self) -> InitInfo:
        if self._info is None:
            raise ApiError(409, "conflict", "No trainer has joined. Call /init_weight_transfer_engine first.")
        return self._info

    def _require_update(self) -> int:
        if self._received is None:
            raise ApiError(409, "conflict", "No update is open, or a part of it failed. Call /start_weight_update.")
        return self._received

    async def _ask(self, order: Order) -> str:
        """Has the receiver carry out an order. It is ended if that fails, or if the trainer hangs up."""
        assert self._child
        reader, writer, _ = self._child
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(self.close)
            writer.write(msgspec.json.encode(order) + b"\n")
            line = b""
            with contextlib.suppress(TimeoutError, ConnectionError):
                line = await asyncio.wait_for(reader.readline(), _ANSWER_SECONDS)
            result, error = msgspec.json.decode(line or b'["", "the receiver ended or hung"]', type=tuple[str, str])
            if error:  # not a 500, which TRL would send again without its broadcast
                raise ApiError(409, "transfer_failed", f"The weights could not be received: {error.rstrip('.')}.")
            on_failure.pop_all()
        return result
