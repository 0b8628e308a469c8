"""The one request type, which every protocol translates onto."""

from msgspec import Struct


class Message(Struct, frozen=True):
    role: str
    content: str
    name: str | None = None


class Conversation(Struct, frozen=True):
    messages: tuple[Message, ...]
    add_generation_prompt: bool = True


Prompt = str | list[int] | Conversation


class Request(Struct, frozen=True, kw_only=True):
    """What a client asked for. Its values are in range, but not yet checked against a model or a tokenizer."""

    prompts: tuple[Prompt, ...]
    choices: int = 1  # for each prompt
    max_tokens: int | None = None
    default_max_tokens: int | None = None  # gives way to the context; None is all that the context leaves
    min_tokens: int = 0
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: tuple[tuple[int, float], ...] = ()
    stop: tuple[str, ...] = ()
    stop_tokens: tuple[int, ...] = ()
    ignore_eos: bool = False
    logprobs: int | None = None
    echo: bool = False
    cache_salt: str = ""
    prompt_param: str = "prompt"  # what the client's protocol calls these two, for errors
    max_tokens_param: str = "max_tokens"
