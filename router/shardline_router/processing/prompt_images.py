"""Puts a chat's images into its prompt, as the tokens that the model's processor would write for them."""

import re
from collections.abc import Iterator

from msgspec.structs import replace

from shardline_core.errors import ApiError, invalid
from shardline_core.messages import PromptImage
from shardline_core.placeholders import ImageRule
from shardline_core.served import ServedModel
from shardline_core.tokenizer.conversation import IMAGE_MARKS, ChatImage, Conversation
from shardline_core.tokenizer.tokenizer import Tokenizer

Placed = tuple[list[int], tuple[PromptImage, ...]]  # a prompt's tokens, and its images


def bad_image(image: ChatImage, problem: str, code: str = "invalid_image") -> ApiError:
    return invalid(image.param, f"The image at {image.param} {problem}.", code)


def check_takes_images(model: ServedModel, chat: Conversation) -> None:
    if chat.images and model.images is None:
        reason = f", as {model.no_images.rstrip('.')}" if model.no_images else ""
        problem = f"cannot be read: this model takes no images{reason}. Send only text"
        raise bad_image(chat.images[0], problem, "unsupported_parameter")


class PromptImages:
    """Tokenizes one rendered chat for a model that takes images.

    `text` is the prompt with each image's placeholder, in which every run of the rule's token is cut to one, since
    thousands are slow to tokenize. `place` restores the runs. A client's own text may spell that token, or the marker.
    There they become ordinary tokens, which the model can read and which no one can take for an image.
    """

    def __init__(self, rendered: str, chat: Conversation, rule: ImageRule, tokenizer: Tokenizer) -> None:
        self._rule, self._tokenizer = rule, tokenizer
        self._images: list[ChatImage] = []  # in the prompt's order
        self._spellings = {rule.token: tokenizer.vocabulary.bytes_of(rule.token).decode()}
        if (marker := tokenizer.vocabulary.added.get(rule.marker)) is not None:
            self._spellings[marker] = rule.marker
        # For each of those tokens in `text`, in order: its image's index and its run's length, or None for a client's.
        self._uses: dict[int, list[tuple[int, int] | None]] = {token: [] for token in self._spellings}
        self.text = "".join(self._pieces(rendered, chat))

    def place(self, tokens: list[int], param: str) -> Placed:
        """Returns the whole prompt and its images, given the tokens of `text`."""
        if not self._images and self._uses.keys().isdisjoint(tokens):
            return tokens, ()
        if any(tokens.count(token) != len(uses) for token, uses in self._uses.items()):
            problem = f"The tokenizer does not keep {self._rule.marker}, the model's token for images, apart from text"
            raise invalid(param, f"{problem} in this prompt. Remove any text that resembles it.")
        uses, placed, spans = {token: iter(each) for token, each in self._uses.items()}, [], dict[int, list[int]]()
        plain = {token: self._as_text(text) for token, text in self._spellings.items()}
        for token in tokens:
            if token not in uses:
                placed.append(token)
            elif (use := next(uses[token])) is None:
                placed += plain[token]
            else:
                index, length = use
                if token == self._rule.token:
                    spans.setdefault(index, [len(placed), 0])[1] = len(placed) + length
                placed += [token] * length
        return placed, tuple(
            PromptImage(image.hash, spans[index][0], spans[index][1], image.width, image.height, image.data)
            for index, image in enumerate(self._images)
        )

    def _pieces(self, rendered: str, chat: Conversation) -> Iterator[str]:
        for index, piece in enumerate(IMAGE_MARKS.split(rendered) if chat.images else [rendered]):
            if index % 2:
                yield self._placeholder(chat.images[int(piece)])
            else:
                for token, spelling in self._spellings.items():
                    self._uses[token] += [None] * piece.count(spelling)
                yield piece

    def _placeholder(self, image: ChatImage) -> str:
        try:
            text = self._rule.expand(image.width, image.height).text
        except ValueError as error:
            raise bad_image(image, f"does not suit this model: {error}") from None
        for token, spelling in self._spellings.items():
            runs = re.compile(f"(?:{re.escape(spelling)})+")
            self._uses[token] += [(len(self._images), len(run) // len(spelling)) for run in runs.findall(text)]
            text = spelling.join(runs.split(text))
        self._images.append(image)
        return text

    def _as_text(self, spelling: str) -> list[int]:
        """Returns ordinary tokens that spell a special one. Neither part of it is that token."""
        return [token for part in (spelling[:1], spelling[1:]) for token in self._tokenizer.encode(part, False)]


def last_tokens(tokens: list[int], images: tuple[PromptImage, ...], count: int) -> Placed:
    """Keeps at most that many of a prompt's last tokens. An image that would be cut goes whole."""
    cut = len(tokens) - count
    cut = max([cut, *(image.end for image in images if image.start < cut)])
    kept = (replace(image, start=image.start - cut, end=image.end - cut) for image in images if image.start >= cut)
    return tokens[cut:], tuple(kept)
