"""The interface between models and back ends.

A `Backend` owns layouts: it packs matrices, allocates the KV cache and records a forward pass. `Ops` is what that
pass is written in. Ops take no lengths, positions or block tables: those come from the `Batch` at each replay, so a
pass holds no data-dependent Python and can become a native program or a CUDA graph.

Shapes: `rows` is one for each token of the batch, and after `select`, one for each logit row.
A pass hands the tensors that ops return to other ops, whole, and does nothing else with them.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np
from msgspec import msgpack
from numpy.typing import NDArray
from torch import Tensor, dtype

from shardline_kernels.latent import LatentOps
from shardline_kernels.quantized import Quantized, Stack
from shardline_kernels.recurrent import RecurrentOps
from shardline_kernels.sampling import Sampler

BLOCK_TOKENS = 16
NO_STATE = -1  # in place of a slot of recurrent state
PEER_TIMEOUT_SECONDS = 120.0  # how long a rank waits for another in a collective
ABSENT = -1e30  # the logit of a token that only other adapters have. A sampler would treat -inf as an error

Indices = NDArray[np.int32]
Weight = Tensor | Quantized | Stack  # [outputs, inputs]
# What follows the queries in a layer's projection: keys and values, keys that serve as the values too, or nothing.
KvColumns = Literal["both", "keys", "none"]


class Batch(NamedTuple):
    """One step's tokens: a run of consecutive positions from each of some sequences."""

    tokens: Indices  # [tokens]. If the sampler overlaps, some may be `sampling.placeholder`s
    positions: Indices  # [tokens]
    starts: Indices  # [sequences + 1]: each sequence's first row, then the number of tokens
    tables: Indices  # [sequences, longest]: each sequence's blocks, padded with 0
    logit_rows: Indices  # the rows that reach the output head
    adapters: Indices  # [sequences]: each one's slot in the lists that the adapters' ops take. 0 is no adapter
    rotations: Indices  # [sequences]: which of `store_kv`'s RoPE tables each one takes
    # Like `tables`, for the layers with a window, if their caches have blocks of their own. An entry that is behind
    # the window of all of a sequence's rows may name any block of the cache, and what that holds changes no result.
    window_tables: Indices | None = None
    # Slots of the recurrent layers' caches, as recurrent.py describes. Without them, every slot is NO_STATE.
    state_sources: Indices | None = None  # [sequences]. With NO_STATE, a sequence starts from zeros
    state_targets: Indices | None = None  # [tokens]. With NO_STATE, the state after that row is not kept
    # [tokens, 3]: each row's position in time, height and width, for M-RoPE. Without it, all three are `positions`.
    rope_positions: Indices | None = None
    # [tokens]: the last position that a row sees in a bidirectional layer. It is in the row's own chunk, at or
    # after the row, and never before that of the row before.
    horizons: Indices | None = None
    image_rows: Indices | None = None  # ascending: the rows that stand for a part of an image
    image_embeddings: NDArray[np.float32] | None = None  # [image rows, levels * hidden]
    # [tokens, 2]: each token's row in an encoder's tables of positions and of token types. Without it, all are 0.
    table_rows: Indices | None = None
    draft: bool = False  # whether it is for the draft model, which has caches of its own. A back end ignores it
    # [tokens, bytes]: what the pipeline stage before has sent to this rank, in the type of the back end's activations.
    activations: NDArray[np.uint8] | None = None

    @property
    def arrays(self) -> tuple[Any, ...]:
        """Lists the arrays that are the same on every rank, in order."""
        return self[:-2]

    @classmethod
    def plain(cls, tokens: Indices, positions: Indices, starts: Indices, tables: Indices, rows: Indices) -> "Batch":
        """Makes a batch with no LoRA adapters, in which every sequence takes the first RoPE table."""
        zeros = np.zeros(len(tables), dtype=np.int32)
        return cls(tokens, positions, starts, tables, rows, zeros, zeros)

    @classmethod
    def alone(cls, tokens: Sequence[int]) -> "Batch":
        """Makes a batch of one whole sequence, in the cache's first blocks, with logits for every token."""
        count = len(tokens)
        rows, table = np.arange(count, dtype=np.int32), np.arange(-(-count // BLOCK_TOKENS), dtype=np.int32)
        starts = np.array([0, count], dtype=np.int32)
        return cls.plain(np.array(tokens, dtype=np.int32), rows, starts, table[None], rows)

    def to_bytes(self) -> bytes:
        parts = [None if part is None else (part.dtype.str, part.shape, part.tobytes()) for part in self.arrays]
        return msgpack.encode([*parts, self.draft])

    @classmethod
    def from_bytes(cls, data: bytes) -> "Batch":
        *parts, draft = msgpack.decode(data)
        arrays: list[Any] = [part and np.frombuffer(part[2], part[0]).reshape(part[1]) for part in parts]
        return cls._make([*arrays, draft, None])


@dataclass(frozen=True)
class Limits:
    """The largest batch that a recording must hold."""

    tokens: int
    logit_rows: int
    positions: int = 0  # in a sequence; only a GPU needs it
    graphs: tuple[int, ...] = ()  # the sizes of decode batch for which a GPU captures a graph, ascending
    mixed_graphs: tuple[int, ...] = ()  # and the numbers of tokens for which it does so when some are prefills
    window_tables: bool = False  # whether a batch may have them; only a GPU needs to know
    states: bool = False  # likewise for the slots of recurrent state
    received: int = 0  # likewise: the columns that the pass takes from `receive`
    sends: bool = False  # likewise: the pass is for a later stage, so it returns a row for each token


class Matrix(Protocol):
    """A weight and its bias in a back end's own layout."""

    @property
    def nbytes(self) -> int: ...


class Cache(Protocol):
    """One layer's KV in a back end's own layout."""

    @property
    def nbytes(self) -> int: ...


class QkNorms(NamedTuple):
    """The float32 weights of the RMSNorms of the queries and the keys."""

    query: Tensor
    key: Tensor
    eps: float
    values: bool = False  # whether `store_kv` also normalizes each head of the values, with no weight

    def map(self, change: Callable[[Tensor], Tensor]) -> "QkNorms":
        return self._replace(query=change(self.query), key=change(self.key))


class ClampedSwiglu(NamedTuple):
    """gpt-oss's activation: g * sigmoid(alpha * g) * (u + 1), with g at most `limit` and u within `limit` of zero."""

    alpha: float
    limit: float


Activation = str | ClampedSwiglu  # reference.py's ACTIVATIONS defines each name
# The activations of an MLP that has no gate, whose first matrix is `up` alone.
UNGATED = ("relu2", "ungated_relu", "ungated_gelu", "ungated_gelu_tanh")


class RouterRule(NamedTuple):
    """Says how a token's scores become its experts and their weights. The default is top-k and a softmax."""

    sigmoid: bool = False  # an expert's weight is the sigmoid of its score
    bias: Tensor | None = None  # float32 [experts]. Experts rank by sigmoid(score) + bias, and not by score
    groups: int = 1  # the experts fall into so many equal runs, ranked by their best expert, or with a bias, best two
    kept_groups: int = 1  # experts are chosen from only so many of the best runs
    gains: Tensor | None = None  # float32 [experts]. They multiply the weights, after any normalizing
    weighs_inputs: bool = False  # a weight multiplies gate_up's result, and not down's


class Expert(NamedTuple):
    """One expert's matrices. All of a layer's experts have the same shapes, but any precision and biases."""

    gate_up: Any  # [2 * width, hidden]
    down: Any  # [hidden, width]


class Experts(NamedTuple):
    """An MoE layer's experts, and the rule that routes a token to them."""

    experts: Sequence[Expert]
    chosen: int  # top-k: the experts that each token takes
    normalize: bool  # whether the chosen experts' weights are divided by their sum
    activation: Activation
    rule: RouterRule = RouterRule()


class LowRank(NamedTuple):
    """A LoRA adapter's change to a matrix, up @ down. Both are floats, and their rank is the adapter's own."""

    down: Any  # [rank, inputs]
    up: Any  # [outputs, rank]


class TokenRows(NamedTuple):
    """An adapter's own rows of the embedding or the head, as floats, for consecutive tokens."""

    matrix: Any
    first: int


class Group(Protocol):
    """The TP ranks of one replica, as the ops see them.

    A wait on a peer raises ConnectionError after a timeout, or soon after any rank calls `abort`.
    """

    rank: int

    @property
    def rounds(self) -> int:
        """Counts the collectives that this rank has entered. The rank that holds the others up has the lowest count."""

    def all_reduce(self, x: Tensor) -> None:
        """All-reduces x across the TP ranks, in place."""

    def gather(self, x: Tensor, widths: Sequence[int]) -> Tensor:
        """Concatenates each rank r's x [rows, widths[r]] on rank 0. The other ranks' result has no meaning."""

    def abort(self) -> None:
        """Breaks the group permanently. Any thread may call it, and it does not block."""


class Ops(RecurrentOps, LatentOps, Protocol):
    """The ops that a forward pass calls.

    A matrix or a cache must come from the same back end as the ops. A list that is indexed by LoRA slot has None for
    slot 0.
    """

    def embed(self, table: Any, first_token: int) -> Tensor:
        """Looks up row `token - first_token` of the table for each token, or zeros if the table does not hold it."""

    def receive(self, columns: range, width: int) -> Tensor:
        """Gives [rows, width]: the batch's `activations` in those columns, among zeros. With none, all are zeros."""

    def embed_images(self, x: Tensor, level: int) -> None:
        """Puts that level of `image_embeddings` in x's image rows. Level 0 replaces them; a later one is added."""

    def add_table_rows(self, x: Tensor, table: Tensor, column: int) -> None:
        """Adds the row that this column of `table_rows` names to each token's, in place. The table is float32."""

    def add_norm(self, x: Tensor | None, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
        """Adds x to residual [rows, hidden] in place, and returns the sum's RMSNorm."""

    def add_layer_norm(
        self, x: Tensor | None, residual: Tensor, weight: Tensor, bias: Tensor | None, eps: float
    ) -> Tensor:
        """Does as `add_norm` does, with a LayerNorm. The weight and the bias are float32."""

    def linear(self, x: Tensor, matrix: Any) -> Tensor:
        """Multiplies x [rows, inputs] by the matrix and adds its bias, giving [rows, outputs]."""

    def logits(self, x: Tensor, matrix: Any) -> Tensor:
        """Computes `linear` with a float32 result on every back end, for the LM head and MoE routers."""

    def scale(self, x: Tensor, factor: float) -> None:
        """Multiplies x by the factor in place."""

    def scale_by_position(self, x: Tensor, factors: Tensor) -> None:
        """Multiplies each token's row in place by the factor for its position. factors is float32 [positions]."""

    def softcap(self, x: Tensor, cap: float) -> None:
        """Replaces float32 logits by cap * tanh(x / cap) in place. Those that are ABSENT stay so."""

    def columns(self, x: Tensor, start: int, stop: int) -> Tensor:
        """Copies some of x's columns."""

    def concat(self, left: Tensor, right: Tensor) -> Tensor:
        """Joins the columns of two tensors."""

    def add(self, x: Tensor, residual: Tensor) -> None:
        """Adds x to residual in place."""

    def qk_squares(self, qkv: Tensor, queries: int, keys: int) -> Tensor:
        """Sums the squares of the first `queries` columns, and of the next `keys`, into float32 [rows, 2]."""

    def qk_norm(self, qkv: Tensor, squares: Tensor, norms: QkNorms, counts: tuple[int, int]) -> None:
        """Normalizes all of a row's queries together, and all of its keys, in place.

        `squares` is `qk_squares` summed over the ranks, and `counts` says how many terms each of its sums has.
        """

    def store_kv(
        self,
        qkv: Tensor,
        rope: Tensor,
        cache: Any,
        norms: QkNorms | None = None,
        interleaved: bool = False,
        kv: KvColumns = "both",
        windowed: bool = False,
        axes: Tensor | None = None,
    ) -> Tensor:
        """Normalizes and rotates each head of q and k, caches k and v, and returns q. It may overwrite qkv.

        qkv is [rows, (heads + 2 * kv_heads) * head_dim]. If `kv` is "keys" it has no values, which are the keys as they
        were before their norm and rotation. If `kv` is "none" it has only queries, and nothing is cached.
        `windowed` says that the cache's attention has a window, and so takes any `window_tables` of the batch.
        With an 8-bit cache, each head of q and k then goes through `kv8.hadamard`, so q suits only such a cache.

        rope is [positions, rotary_dim], cosines and then sines, or a stack of such tables. Only a head's first
        `rotary_dim` dimensions are rotated: i with i + rotary_dim / 2, or if `interleaved`, 2i with 2i + 1.
        `axes` is int32 [rotary_dim / 2], for M-RoPE: the column of `rope_positions` that each pair is rotated by.
        """

    def attention(
        self,
        q: Tensor,
        cache: Any,
        scale: float,
        window: int = 0,
        chunked: bool = False,
        softcap: float = 0.0,
        sinks: Tensor | None = None,
        bidirectional: bool = False,
        ahead: int = 0,
    ) -> Tensor:
        """Computes causal attention of q [rows, heads * head_dim] over the KV cache, this step's KV included.

        With a `window`, a token sees only that many positions, its own included. If it is `chunked`, a token sees
        back only to the last multiple of `window`. A `softcap` turns each scaled score s into cap * tanh(s / cap).
        `sinks` is float32 [heads]: one more score in each head's softmax, as it is, whose value is zero.
        If `bidirectional`, a row also sees the later positions up to its own entry in any `horizons` of the batch,
        and with `ahead`, at most so many of them.
        """

    def act_and_mul(self, gate_up: Tensor, activation: Activation) -> Tensor:
        """Computes activation(gate) * up from [rows, 2 * width], or with an UNGATED one, activation([rows, width])."""

    def experts(self, x: Tensor, scores: Tensor, moe: Experts, shared: Tensor | None) -> Tensor:
        """Runs an MoE layer: the weighted sum of down(act_and_mul(gate_up(x))) over each row's top experts.

        scores is float32 [rows, experts], and ties go to the lower index. `shared` [rows, hidden] is added if it is
        given. scores may then have one more column, whose sigmoid is its weight.
        """

    def adapt(self, x: Tensor, out: Tensor, changes: Sequence[LowRank | None]) -> None:
        """Applies LoRA: adds up(down(x)) to each row of out whose slot has a change. Other rows keep their bits."""

    def adapt_embedding(self, x: Tensor, tables: Sequence[TokenRows | None]) -> None:
        """Replaces each row of x whose slot has a row for its token."""

    def adapt_logits(self, x: Tensor, logits: Tensor, heads: Sequence[TokenRows | None], ends: Sequence[int]) -> Tensor:
        """Returns the logits as [rows, max(ends)], with the columns from a head's `first` on set to x times that head.

        A row's columns from ends[slot] on are ABSENT. Those before it are all in logits or in its head.
        """

    def select(self, x: Tensor) -> Tensor:
        """Keeps the batch's logit rows."""

    def all_reduce(self, x: Tensor, group: Group) -> None:
        """All-reduces x across the TP ranks, in place."""

    def gather(self, x: Tensor, widths: Sequence[int], group: Group) -> Tensor:
        """Concatenates each rank r's x [rows, widths[r]] on rank 0. The other ranks' result has no meaning."""


Forward = Callable[[Ops], Tensor]


def first_seen(position: int, window: int, chunked: bool) -> int:
    """Returns the earliest position that a token attends to, as `Ops.attention` defines it."""
    return position - position % window if chunked else max(position + 1 - window, 0) if window else 0


class Recording(Protocol):
    """A forward pass that is ready to be replayed for any batch within its limits."""

    def __call__(self, batch: Batch) -> Tensor:
        """Runs the pass. The result is valid until the next call."""

    def profile(self, on: bool) -> dict[str, float]:
        """Returns the seconds spent in each op since the last call, if they were timed, and starts or stops timing."""
        return {}


class Backend(Protocol):
    """Owns the layouts of weights and KV caches on one kind of device, and records forward passes."""

    name: str

    def pack(self, weight: Weight, bias: Tensor | None = None) -> Matrix: ...

    def unpack(self, matrix: Any) -> tuple[Weight, Tensor | None]:
        """Returns exactly what was packed, on the host, with a float32 bias. Any thread may call it while steps run."""

    def stack(self, matrices: Sequence[Any]) -> None:
        """Declares that these are the same matrix of each expert, in order, so a GPU can allocate them together."""
        return

    def new_cache(self, blocks: int, kv_heads: int, head_dim: int, dtype: dtype) -> Cache:
        """Allocates pages of keys and values. kv8.py describes those of an 8-bit dtype."""

    def kv_pages(self, cache: Any) -> list[Tensor]:
        """Gives writable views of all that a `new_cache` holds, scales included, each as [blocks, kv_heads, ...]."""

    def new_latent_cache(self, blocks: int, width: int, dtype: dtype) -> Cache:
        """Allocates pages that hold one vector for each token. Only `latent_attention` reads 8-bit ones."""

    def new_state(self, slots: int, width: int) -> Cache:
        """Allocates the cache of one recurrent op: `width` float32 numbers in each slot."""

    def precompile(self, forward: Forward, limits: Limits, threads: int) -> None:
        """Compiles the kernels that `record` would, if any. Any thread may call it while steps run."""
        return

    def record(self, forward: Forward, limits: Limits) -> Recording:
        """Records the pass. It leaves the KV cache as it was, so a pass may be recorded again between two steps."""

    def sampler(self) -> Sampler: ...
