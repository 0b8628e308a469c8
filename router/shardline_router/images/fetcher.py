"""Fetches remote images, only from --allowed-media-domains."""

import asyncio
import re
from collections import defaultdict
from collections.abc import AsyncGenerator
from typing import NamedTuple

import aiohttp
from yarl import URL

from shardline_core.errors import ApiError, SetupError, first_line, quote, shorten, without_secrets
from shardline_core.tokenizer.conversation import ChatImage
from shardline_router.images.data_urls import check_file_size
from shardline_router.limits import MAX_REDIRECTS, MAX_URL_CHARACTERS
from shardline_router.processing.prompt_images import bad_image

_FETCHES_PER_KEY = 16
_REDIRECTS = (301, 302, 303, 307, 308)
_HEADERS = {"User-Agent": "Shardline", "Accept": "image/*, */*;q=0.5", "Accept-Encoding": "identity"}
_DOMAIN = re.compile(r"(?P<below>\*\.)?(?P<host>[\w-]+(\.[\w-]+)*\.?|\[[0-9a-fA-F:.]+\])(:(?P<port>\d{1,5}))?")
_AS_DATA = "Send the file as a data: URL, such as data:image/png;base64,DATA"


class Domain(NamedTuple):
    """Represents one entry of --allowed-media-domains."""

    host: str
    port: int | None  # None allows any
    below: bool  # it names the host's subdomains, and not the host

    def allows(self, url: URL) -> bool:
        """Matches the whole name. One that only ends right could hold a NUL, at which a resolver might stop."""
        pattern = r"([a-z0-9_-]+\.)+" * self.below + re.escape(self.host)
        return self.port in (None, url.port) and bool(re.fullmatch(pattern, _host(url)))


def parse_domains(text: str | None) -> tuple[Domain, ...]:
    """Reads --allowed-media-domains, with commas or spaces between its entries, or as a JSON list."""
    domains = []
    for word in re.findall(r"""[^\s,"']+""", re.sub(r"""(?s)^\s*\[\s*(["'].*)?\]\s*$""", r"\1", text or "")):
        try:
            if not (match := _DOMAIN.fullmatch(word)):
                raise ValueError
            url = URL(f"http://{word.removeprefix('*.')}")
            domains.append(Domain(_host(url), url.port if match["port"] else None, bool(match["below"])))
        except ValueError:
            raise SetupError(
                f"--allowed-media-domains has {quote(word)}, which is not a host. Give it with no scheme or path, "
                "as in images.example.com, *.example.com or 10.0.0.7:8080."
            ) from None
    return tuple(domains)


class ImageFetcher:
    """Follows redirects itself, so that it checks each URL before it connects. It keeps no cookies and no files."""

    def __init__(self, domains: str | None) -> None:
        self._domains = parse_domains(domains)
        self._turns = defaultdict[str, asyncio.Semaphore](lambda: asyncio.Semaphore(_FETCHES_PER_KEY))

    def locate(self, image: ChatImage) -> URL:
        """Returns an image's URL, or raises ApiError if it may not be fetched."""
        return self._allowed(image, image.url.strip(), None)

    async def fetch(self, image: ChatImage, key: str) -> AsyncGenerator[bytes, None]:
        """Yields a file in pieces, or raises ApiError. The caller limits the time."""
        url, size = self.locate(image), 0
        options = aiohttp.ClientTimeout()
        try:
            async with (
                self._turns[key],
                aiohttp.ClientSession(
                    headers=_HEADERS, cookie_jar=aiohttp.DummyCookieJar(), auto_decompress=False, timeout=options
                ) as session,
            ):
                for _ in range(MAX_REDIRECTS + 1):
                    async with session.get(url, allow_redirects=False) as response:
                        if response.status in _REDIRECTS and (location := response.headers.get("Location")):
                            url = self._allowed(image, location, url)
                            continue
                        if response.status != 200:
                            raise unfetched(image, f"{_host(url)} answered with the status {response.status}")
                        check_file_size(image, response.content_length or 0)
                        async for piece in response.content.iter_any():
                            check_file_size(image, size := size + len(piece))
                            yield piece
                        return
        except (aiohttp.ClientError, OSError, ValueError) as error:
            raise unfetched(image, shorten(without_secrets(first_line(error)), 160)) from None
        raise unfetched(image, f"it redirects more than {MAX_REDIRECTS} times")

    def _allowed(self, image: ChatImage, text: str, base: URL | None) -> URL:
        """Parses a URL once, so that the host that is checked is the one that is connected to."""
        verb = "has" if base is None else "redirects to"
        try:
            url = None if len(text) > MAX_URL_CHARACTERS else URL(text) if base is None else base.join(URL(text))
        except ValueError:
            url = None
        if url is None or url.scheme not in ("http", "https") or not url.raw_host:
            what = f"{quote(without_secrets(shorten(text)))}, which is not an http or https URL"
            rule = f"of up to {MAX_URL_CHARACTERS} characters. A file path is never read"
            raise bad_image(image, f"{verb} {what} {rule}. {_AS_DATA}", "invalid_image_url")
        if not any(domain.allows(url) for domain in self._domains):
            what = f"a URL at {quote(url.host_port_subcomponent)}, which is not in the server's --allowed-media-domains"
            raise bad_image(image, f"{verb} {what}. {_AS_DATA}", "invalid_image_url")
        return url


def unfetched(image: ChatImage, reason: str) -> ApiError:
    return bad_image(image, f"could not be fetched: {reason.rstrip('.')}", "invalid_image_url")


def _host(url: URL) -> str:
    return (url.raw_host or "").lower().removesuffix(".")
