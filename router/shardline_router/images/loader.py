"""Loads a chat's images: it gets each file, checks those that it has not seen, and finds their sizes."""

import asyncio
from collections import OrderedDict
from contextlib import ExitStack, aclosing
from functools import partial
from hashlib import sha256

from msgspec.structs import replace

from shardline_core.errors import overloaded
from shardline_core.tokenizer.conversation import ChatImage, Conversation
from shardline_router import limits
from shardline_router.fleet.shares import Shares
from shardline_router.images.checker import ImageChecker
from shardline_router.images.data_urls import is_data_url, read_data_url
from shardline_router.images.fetcher import ImageFetcher, unfetched
from shardline_router.lanes import Lanes
from shardline_router.metrics.trace import current_key
from shardline_router.processing.prompt_images import bad_image

KEPT_SIZES = 1 << 14  # of files that were found sound. Each takes about 300 bytes
_PIXELS_PER_BYTE = 4  # for choosing a lane, since a small file may have many pixels


class ImageLoader:
    """Serves every request on one event loop. Its lanes are its own, so images never hold up a text."""

    def __init__(self, domains: str | None) -> None:
        self._fetcher, self._checker, self._lanes = ImageFetcher(domains), ImageChecker(), Lanes()
        # By key and hash. Were keys to share it, one could tell by the time what another has sent.
        self._sizes: OrderedDict[tuple[str, bytes], tuple[int, int]] = OrderedDict()
        self.held = Shares()  # the bytes of open requests' files

    async def load(self, chat: Conversation, held: ExitStack) -> Conversation:
        """Returns the chat with its images loaded, or raises ApiError. Their bytes count until `held` is closed.

        No image is decoded until all of them are known to be within the limits.
        """
        key = current_key()
        images = await self._read(chat.images, key, held.enter_context(_HeldImages(self.held, key)))
        distinct = {image.hash: image for image in reversed(images)}
        sizes = {name: size for name in distinct if (size := self._recall(key, name))}
        unseen = [image for image in images if image.hash not in sizes and distinct[image.hash] is image]
        pixels = [await self._lanes.run(key, len(each.data), partial(self._count_pixels, key, each)) for each in unseen]
        for image, count in zip(unseen, pixels, strict=True):
            work = max(len(image.data), count // _PIXELS_PER_BYTE)
            sizes[image.hash] = await self._lanes.run(key, work, partial(self._check, key, image))
        sized = (replace(each, width=sizes[each.hash][0], height=sizes[each.hash][1]) for each in images)
        return replace(chat, images=tuple(sized))

    def close(self) -> None:
        self._lanes.close()
        self._checker.close()

    async def _read(self, images: tuple[ChatImage, ...], key: str, held: "_HeldImages") -> list[ChatImage]:
        """Gives each image its file and hash. One that has no URL has come with its file, from `LLM`."""
        remote = [image for image in images if not image.data and not is_data_url(image.url)]
        for image in remote:
            self._fetcher.locate(image)
        fetched, read = await self._fetch_all(remote, key, held), []
        for image in images:
            pieces = [image.data] if image.data else None if is_data_url(image.url) else fetched[image.url]
            size = len(image.url) if pieces is None else sum(map(len, pieces))
            read.append(await self._lanes.run(key, size, partial(_with_file, image, pieces)))
            if pieces is None:
                held.grow(image, len(read[-1].data))
        return read

    async def _fetch_all(self, images: list[ChatImage], key: str, held: "_HeldImages") -> dict[str, list[bytes]]:
        """Fetches each URL once, side by side, and returns the files in pieces."""
        files: dict[str, list[bytes]] = {}

        async def fetch(image: ChatImage, uses: int) -> None:
            try:
                async with asyncio.timeout(limits.FETCH_SECONDS), aclosing(self._fetcher.fetch(image, key)) as pieces:
                    async for piece in pieces:
                        held.grow(image, uses * len(piece))
                        files[image.url].append(piece)
            except TimeoutError:
                raise unfetched(image, f"it did not arrive within {limits.FETCH_SECONDS} s") from None

        try:
            async with asyncio.TaskGroup() as group:
                for image in images:
                    if image.url not in files:
                        files[image.url] = []
                        group.create_task(fetch(image, sum(each.url == image.url for each in images)))
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None
        return files

    def _count_pixels(self, key: str, image: ChatImage) -> int:
        """Runs on a thread, as does the next. Another request may have checked the image while this one waited."""
        return 0 if self._recall(key, image.hash) else self._checker.count_pixels(image)

    def _check(self, key: str, image: ChatImage) -> tuple[int, int]:
        size = self._sizes[key, image.hash] = self._recall(key, image.hash) or self._checker.check(image)
        if len(self._sizes) > KEPT_SIZES:
            self._sizes.popitem(last=False)
        return size

    def _recall(self, key: str, name: bytes) -> tuple[int, int] | None:
        try:
            self._sizes.move_to_end((key, name))
            return self._sizes[key, name]
        except KeyError:
            return None


class _HeldImages:
    """Counts one request's files against its own limit and its key's share, for the length of a `with` block."""

    def __init__(self, shares: Shares, key: str) -> None:
        self._shares, self._key, self._size = shares, key, 0

    def __enter__(self) -> "_HeldImages":
        return self

    def __exit__(self, *_: object) -> None:
        self._shares.add(self._key, -self._size)

    def grow(self, image: ChatImage, size: int) -> None:
        if self._size + size > (most := limits.MAX_REQUEST_IMAGE_BYTES):
            raise bad_image(image, f"takes the request's images past {most} bytes, which is the limit")
        if not self._shares.allows(self._key, size, limits.MAX_HELD_IMAGE_BYTES):
            raise overloaded(f"its open requests hold {limits.MAX_HELD_IMAGE_BYTES} bytes of images")
        self._shares.add(self._key, size)
        self._size += size


def _with_file(image: ChatImage, pieces: list[bytes] | None) -> ChatImage:
    data = read_data_url(image) if pieces is None else b"".join(pieces)
    return ChatImage(image.param, data=data, hash=sha256(data).digest())
