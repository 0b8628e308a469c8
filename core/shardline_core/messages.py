"""Defines the messages between the router and a replica's rank 0."""

from typing import Literal

from msgspec import Struct

from shardline_core.wire import Address

PAUSED = 0  # in place of an epoch, which numbers each desired state that the cluster is given


class Sampling(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Says how one sequence samples its tokens and when it ends. A rank gets only values that were checked."""

    max_tokens: int  # may be 0; with the prompt it fits the context
    temperature: float = 1.0  # 0 is greedy
    top_k: int = 0  # 0 is no limit
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int = 0  # unsigned, 64 bits
    choice: int = 0  # which of a prompt's n answers this is
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: tuple[tuple[int, float], ...] = ()  # each token at most once
    stop_tokens: tuple[int, ...] = ()  # includes the model's end tokens, unless they are ignored
    min_tokens: int = 0  # stop tokens cannot be drawn until this many tokens are out
    logprobs: int | None = None  # how many of the likeliest tokens to report beside each chosen one
    score_prompt: bool = False  # report logprobs for the prompt too
    processed_logprobs: bool = False  # the logprobs of drawn tokens are those of the distribution that they came from
    bad_words: tuple[tuple[int, ...], ...] = ()  # runs of tokens that the answer may not hold
    allowed_tokens: tuple[int, ...] = ()  # if there are any, no other token is drawn
    grammar: str | None = None  # in llguidance's JSON. The answer ends when it has nothing left to allow


class Lexicon(Struct, frozen=True):
    """Holds the bytes of a model's tokens, for matching grammars on a rank that may have no tokenizer files."""

    key: bytes  # a hash of the rest
    tokens: bytes  # a list of bytes in msgpack, which only the thread that needs it unpacks
    special: tuple[int, ...]  # never matched as text


class Logprobs(Struct, frozen=True, array_like=True):
    """Holds the distribution at one position, which is the model's own unless `Sampling.processed_logprobs` is set."""

    chosen: float
    top: list[tuple[int, float]]  # (token, logprob), likeliest first
    rank: int = 0  # of the chosen token, from 1. It is 0 if no `top` was asked for


class PromptImage(Struct, frozen=True):
    """Holds an image of a prompt, and says which of the prompt's tokens stand for it."""

    hash: bytes  # SHA-256 of the data
    start: int
    end: int  # the positions [start, end) run from its first placeholder token to its last
    width: int  # these two are of the upright picture
    height: int
    data: bytes  # the file, as the client sent it


class Pool(Struct, frozen=True, omit_defaults=True):
    """Asks for a prompt's embedding or scores, in place of tokens. Its `Sampling` has `max_tokens` 0."""

    second: int = 0  # where a pair's tokens of type 1 begin; 0 if there are none
    skip: int = 0  # the first tokens, which pooling leaves out; fewer than the prompt has
    dimensions: int = 0  # the embedding is cut to so many before it is normalized; 0 keeps all
    normalize: bool | None = None  # None does as the model's files say
    activation: bool = True  # False gives a reranker's logits


class Submit(Struct, frozen=True, tag=True):
    """Starts a sequence, or goes on with one from where another replica left it."""

    id: int  # names the sequence on this link
    prompt: list[int]
    sampling: Sampling
    cache_salt: str = ""
    generated: list[int] = []  # its answer so far
    scored: int = 0  # how many of its prompt's logprobs are known
    adapter: str = ""  # its id, which is a hash of its content
    lexicon: Lexicon | bytes | None = None  # whole the first time for an epoch, and then by its key
    request: int = 0  # the sequences of one request have the same number, and share its turns
    key: str = ""  # the name of the API key that sent it; a key's requests share its turns
    priority: int = 0  # lower goes sooner, as in vLLM
    epoch: int = PAUSED  # that it was tokenized for. A replica runs it on that epoch's weights, or not at all
    images: tuple[PromptImage, ...] = ()  # in the prompt's order
    prediction: list[int] = []  # what the client expects the answer to be. It is only a source of drafts
    pool: Pool | None = None  # for, and only for, a model that embeds or reranks
    peer: Address | None = None  # a replica that may hold more of its KV. If that fails, the KV is recomputed
    background: bool = False  # it gets only the places, KV and time that the other sequences leave


class Prefetch(Struct, frozen=True, tag=True):
    """Brings blocks into the prefix cache in the background, from host memory, a peer or the store.

    It takes only blocks that no sequence holds, and is answered only by `Report.stored`. A later sequence waits for it.
    """

    keys: list[bytes]  # block hashes and `window_key`s, each prefix's head before its tail
    peer: Address | None = None
    epoch: int = PAUSED


class Cancel(Struct, frozen=True, tag=True):
    """Frees a sequence. Outputs that were already sent may still arrive; an unknown id is ignored."""

    id: int


class Paused(Struct, frozen=True, tag=True):
    """Acknowledges a report of PAUSED. The router submits nothing more until it hears of an epoch."""


class Output(Struct, omit_defaults=True):
    """Says what one step did for one sequence. The first step that runs it sends one, even with no token.

    A sequence that is pooled gets one output in all, which has its `vector` and ends it with "stop".
    """

    id: int
    tokens: list[int] = []  # a stop token is included
    logprobs: list[Logprobs] = []  # one for each token, if asked for
    prompt_logprobs: list[Logprobs] = []  # for the prompt's next tokens, from its second on; all precede `tokens`
    cached_tokens: int | None = None  # in the first output only
    finish: Literal["stop", "length", "error"] | None = None
    error: str | None = None
    stuck: bool = False  # the error comes of the request's own grammar or bans
    accepted: int = 0  # of the draft tokens that the step checked
    rejected: int = 0
    vector: bytes = b""  # the embedding, or a score for each label, as little-endian float32


class Load(Struct, frozen=True, array_like=True):
    """Says how busy a replica is."""

    running: int = 0
    waiting: int = 0
    preemptions: int = 0
    kv_use: float = 0.0  # the share of the cache that sequences hold; the rest is free or can be evicted


Tier = Literal["host", "store", "peer"]


class TierStats(Struct, omit_defaults=True):
    """Describes one source of KV blocks behind the device's cache. Its counters run from the start of the rank."""

    used_bytes: int = 0
    capacity_bytes: int = 0
    read_tokens: int = 0
    read_bytes: int = 0
    written_bytes: int = 0  # for "peer", what other replicas have read from this one
    tokens_per_second: float = 0.0  # as measured on fetches, or 0 before the first
    faults: dict[str, int] = {}  # by kind: damaged, full, slow or unreachable


class CacheStats(Struct):
    """Gives the router what it needs to count each tier's use, and to price a fetch against a prefill."""

    tiers: dict[Tier, TierStats] = {}
    prefill_tokens_per_second: float = 0.0  # at a prompt's start, or 0 before the first


class Report(Struct, omit_defaults=True):
    """Tells the router of one step or change of load. The first on a new link lists every cached block."""

    load: Load
    outputs: list[Output] = []
    stored: list[bytes] = []  # hashes of blocks that entered the prefix cache since the last report, and `window_key`s
    evicted: list[bytes] = []  # and that left it; no hash is in both
    epoch: int | None = None  # what new sequences must be tokenized for; in the first report, and when it changes
    context: int | None = None  # with an epoch: the longest sequence, which a GPU may find shorter than was planned
    held: list[int] | None = None  # all the epochs that it runs, when they change. Any other's sequences are dropped
    forced: bool = False  # every sequence that the router has sent is dropped, to make way for a change
    host_stored: list[bytes] = []  # these four are `stored` and `evicted` for the tiers behind the device's cache
    host_evicted: list[bytes] = []
    store_stored: list[bytes] = []  # whichever replica wrote them, and whenever
    store_evicted: list[bytes] = []
    cache: CacheStats | None = None  # when it has changed


Command = Submit | Prefetch | Cancel | Paused
