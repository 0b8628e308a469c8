"""Describes a model as the controller publishes it to the router."""

from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from shardline_core.errors import ApiError, quote
from shardline_core.messages import Lexicon
from shardline_core.placeholders import ImageRule
from shardline_core.tokenizer.tokenizer import Tokenizer

ALIASES = ("ensemble", "tensorrt_llm_bls")  # Triton's clients may call the model by these, so no adapter can
_NAMES_IN_AN_ERROR = 8


class Pooling(Struct, frozen=True, kw_only=True):
    """Says how texts become the prompts of a model that embeds or reranks."""

    task: Literal["embed", "rerank"]
    dimensions: int  # of an embedding; for a reranker, its labels
    prompts: dict[str, str] = {}  # by name. One goes in front of a text, or of a pair's query
    default_prompt: str = ""  # the text of the one for requests that name none
    include_prompt: bool = True  # if not, `Pool.skip` counts the prompt's tokens and any special ones before them
    lower_case: bool = False  # texts are lowered before they are tokenized
    # With this, a pair is one text: "{instruction}", "{query}" and "{document}" are replaced, and no special tokens are
    # added. The instruction is the prompt. Without it, a pair is encoded as the tokenizer encodes pairs.
    pair_template: str = ""
    chat: bool = False  # the chat template writes it instead, from turns of "system" (a prompt), "query" and "document"


class ServedModel(Struct, frozen=True, kw_only=True):
    """Holds what the router needs to know of one epoch's model, or of one adapter over it."""

    epoch: int
    version: str
    tokenizer: Tokenizer
    vocab_size: int
    max_model_len: int
    short_tokens: int = 0  # as the architecture's
    sampling_defaults: dict[str, float] = {}  # from generation_config.json, by the names of a request's fields
    suppressed_tokens: tuple[int, ...] = ()  # from the same file. No request draws them
    images: ImageRule | None = None  # None if it takes no images
    no_images: str = ""  # if its kind of model could, a clause that says why this one does not
    pooling: Pooling | None = None  # None if it generates
    adapter: str = ""  # the id of the adapter that this is the view of, which may add tokens
    source: str = ""  # of that adapter
    adapters: dict[str, "ServedModel"] = {}  # by name

    @property
    def task(self) -> str:
        return self.pooling.task if self.pooling else "generate"

    @property
    def lexicon(self) -> Lexicon:
        return self.tokenizer.vocabulary.lexicon(self.vocab_size)

    def pick(self, name: str, own_name: str) -> "ServedModel":
        """Returns the model or the adapter that has this name, or raises a 404. An empty name is the model's."""
        if name in ("", own_name):
            return self
        if name not in self.adapters:
            names = [own_name, *self.adapters]
            listed = ", ".join(map(repr, names[:_NAMES_IN_AN_ERROR])) + " and more" * (len(names) > _NAMES_IN_AN_ERROR)
            message = f"The model {quote(name)} does not exist. This server has {listed}."
            raise ApiError(404, "model_not_found", message, "model")
        return self.adapters[name]

    def successor(self, later: "ServedModel") -> "ServedModel | None":
        """Returns what can go on with this model's replies in a later epoch: the same tokens must mean the same."""
        view = next((each for each in (later, *later.adapters.values()) if each.adapter == self.adapter), None)
        if (
            view is None
            or self.pooling
            or view.pooling
            or (view.vocab_size, view.images) != (self.vocab_size, self.images)
        ):
            return None
        return view if view.tokenizer is self.tokenizer or view.lexicon.key == self.lexicon.key else None

    def shortened(self, context: int) -> "ServedModel":
        adapters = {name: adapter.shortened(context) for name, adapter in self.adapters.items()}
        return replace(self, max_model_len=context, adapters=adapters)
