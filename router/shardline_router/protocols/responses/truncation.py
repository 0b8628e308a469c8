"""Drops the oldest turns of a conversation that has outgrown the context, without sliding on every turn."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import accumulate

from msgspec.structs import replace

from shardline_core.errors import ApiError
from shardline_core.served import ServedModel
from shardline_core.tokenizer.conversation import IMAGE_MARKS, Conversation, Message
from shardline_router import limits
from shardline_router.pacing import rest
from shardline_router.processing.input import InputProcessor
from shardline_router.processing.long_texts import token_runs
from shardline_router.processing.request import Request

_TURNS = ("user", "assistant")  # the roles at which a cut may fall, so that no result is parted from its call


class TruncatedRequest(Request, frozen=True, kw_only=True):
    """Represents a request with `truncation: auto`.

    Each new cut costs a prefill of all that is kept. So the places to cut lie a quarter of the context apart, counted
    from the conversation's start, and later turns cut at the same place until they have filled that quarter.
    """

    def for_model(self, model: ServedModel) -> Request:
        [chat], context, request = self.prompts, model.max_model_len, super().for_model(model)
        assert isinstance(chat, Conversation)
        room = context - min(self.default_max_tokens or context // 8 or 1, context // 2)
        sizes = [_size(message, chat, model) for message in chat.messages]
        before = [0, *accumulate(sizes)]
        for cut in _cuts(chat.messages, sizes, max(context // 4, 1)):
            if before[-1] - before[cut] <= context and self._fits(kept := _from(cut, chat), model, room):
                return replace(request, prompts=(kept,))
        last = max((i for i, message in enumerate(chat.messages) if message.role in _TURNS), default=0)
        return replace(request, prompts=(_from(last, chat),))

    def _fits(self, chat: Conversation, model: ServedModel, room: int) -> bool:
        try:
            return len(InputProcessor(model).tokenize(chat, self.prompt_param, False)) <= room
        except ApiError:  # if the last cut has the same fault, the request is refused with it
            return False


def _size(message: Message, chat: Conversation, model: ServedModel) -> int:
    """Estimates a message's tokens from below. It leaves out reasoning, which many templates drop."""
    text = IMAGE_MARKS.sub("", message.content) + "".join(call.arguments for call in message.tool_calls)
    size = 2
    for image in (chat.images[int(number)] for number in IMAGE_MARKS.findall(message.content)):
        with suppress(ValueError):  # which tokenizing reports
            size += model.images.expand(image.width, image.height).rows if model.images else 0
    for run in token_runs(model.tokenizer, text[: model.max_model_len * limits.MAX_CHARACTERS_PER_TOKEN], False):
        rest()
        if (size := size + len(run)) > model.max_model_len:
            break
    return size


def _cuts(messages: tuple[Message, ...], sizes: list[int], step: int) -> Iterator[int]:
    """Yields the messages at which the kept part may begin."""
    yield 0
    since = 0
    for index, message in enumerate(messages):
        if since >= step and message.role in _TURNS:
            yield index
            since = 0
        since += sizes[index]


def _from(cut: int, chat: Conversation) -> Conversation:
    """Keeps the leading instructions, the user's message that was being answered at the cut, and all that follows."""
    dropped, kept = chat.messages[:cut], chat.messages[cut:]
    head = next((i for i, message in enumerate(dropped) if message.role not in ("system", "developer")), cut)
    asked = [message for message in dropped if message.role == "user"][-1:] if kept[0].role != "user" else []
    return replace(chat, messages=(*dropped[:head], *asked, *kept))
