"""Cuts a text into windows, and has a server score each."""

import logging
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path

from msgspec import Struct, structs

from shardline.eval.runs import Passage, key_of
from shardline.eval.scorer import Scorer, TooLongError, UnsupportedError
from shardline.eval.settings import Method
from shardline.inputs.datafile import read_text
from shardline_core.errors import SetupError

log = logging.getLogger("shardline")

WINDOW = 2048
PIECE_BYTES = 1 << 18  # of text, in one call to /tokenize


class Window(Struct, frozen=True):
    prompt: str | list[int]
    top: int

    @property
    def key(self) -> str:
        return key_of(self.prompt)

    async def score(self, server: Scorer) -> Passage:
        try:
            echo, size = await server.echo(self.prompt, self.top), None
        except TooLongError as error:
            raise SetupError(f"{error} Use a smaller --window.") from error
        if isinstance(self.prompt, str):
            size = len(self.prompt.removeprefix(echo.tokens[0]).encode())
        return Passage(self.key, echo.tokens[1:], [each or 0.0 for each in echo.logprobs[1:]], echo.tops[1:], size)


def read_passage(path: Path) -> str:
    """Reads a text, without the blank lines at its start and end."""
    text = read_text(path)
    if not (body := text.strip()):
        raise SetupError(f"{path} has no text.")
    start = text.index(body[0])
    return text[text.rfind("\n", 0, start) + 1 : text.find("\n", start + len(body)) + 1 or None]


async def cut_windows(texts: Sequence[str], servers: Sequence[Scorer], method: Method) -> tuple[list[Window], Method]:
    """Cuts the texts into windows that suit all servers. Also returns `method` with `window` and `cut` set."""
    prompts: Sequence[str | list[int]] = ()
    window, cut = method.window or WINDOW, method.cut
    try:
        probes = [await server.tokenize("a") for server in servers]
        if not all(probe.tokens for probe in probes):  # llama-server's has other names for its fields
            raise UnsupportedError("A server's /tokenize gave no tokens.")
        # One position is for the token that is generated. A BOS and a space may be added to a window of bytes.
        room = min((probe.max_model_len or WINDOW + 3) - (3 if cut == "bytes" else 1) for probe in probes)
        window = method.window or min(WINDOW, room)
        if cut != "bytes":
            prompts, *others = [await _token_windows(server, texts, window, method.limit) for server in servers]
            if any(other != prompts for other in others):
                window = method.window or min(WINDOW, room - 2)
                raise UnsupportedError("The two servers have different tokenizers.")
            cut = "tokens"
    except UnsupportedError as error:
        if cut == "tokens":
            raise SetupError(f"The text cannot be cut by tokens. {error} Use --cut bytes, for both runs.") from error
        if cut == "auto":
            log.info("Cutting the text by bytes. %s", error)
        cut = "bytes"
    if cut == "bytes":
        pieces = (piece for text in texts for piece in cut_text(text, window) if piece.strip())
        prompts = list(islice(pieces, method.limit))
    windows = [Window(prompt, method.top_logprobs) for prompt in prompts]
    return windows, structs.replace(method, window=window, cut=cut)


def cut_text(text: str, most_bytes: int) -> Iterator[str]:
    """Yields pieces of at most `most_bytes`, cut at a space or line end in the second half if there is one."""
    start = 0
    while start < len(text):
        end = start + len(text[start : start + most_bytes].encode()[:most_bytes].decode(errors="ignore"))
        if end < len(text):
            gap = max(text.rfind(space, (start + end + 1) // 2, end + 1) for space in " \n")
            end = gap if gap > start else end
        yield text[start:end]
        start = end


async def _token_windows(server: Scorer, texts: Sequence[str], window: int, limit: int | None) -> list[list[int]]:
    """Tokenizes the texts into windows. Each starts with the tokenizer's prefix, such as a BOS."""
    bare, with_special = (await server.tokenize("a")).tokens, (await server.tokenize("a", special=True)).tokens
    opening = with_special[: with_special.index(bare[0])] if bare[0] in with_special else []
    step = max(window - len(opening), 1)
    windows: list[list[int]] = []
    for text in texts:
        tokens: list[int] = []
        for piece in cut_text(text, PIECE_BYTES):
            if limit and len(windows) + len(tokens) // step >= limit:
                break
            tokens += (await server.tokenize(piece)).tokens
        cut = (opening + tokens[start : start + step] for start in range(0, len(tokens), step))
        windows += [each for each in cut if len(each) > 1]
    return windows[:limit]
