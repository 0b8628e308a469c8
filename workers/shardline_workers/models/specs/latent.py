"""Describes multi-head latent attention (MLA), and the indexer that makes it sparse."""

from collections.abc import Sequence

from shardline_core.errors import SetupError
from shardline_workers.kv_cache.spec import CacheSpec, PagedLatent
from shardline_workers.models.axes import Axis, Heads
from shardline_workers.models.specs.base import MixerSpec, Projection, Rope, Spec, check_gain, check_size

NORM_EPS = 1e-6  # of the norms inside the block, whatever the config's rms_norm_eps is
MAX_RANK = 1024
MAX_HEAD_DIM = 512
MAX_INDEX_HEADS = 256
MAX_INDEX_HEAD_DIM = 256
MAX_PICKED = 1 << 20
SCORES_A_TOKEN = 1 << 14  # a GPU's buffer for an indexer's scores is within this many for each token of a full step


class Indexer(Spec, frozen=True):
    """Describes the small attention whose scores pick the positions that a token sees. Every rank runs all of it."""

    heads: int
    head_dim: int
    interleaved: bool  # as in `Rope`

    def projections(self, hidden: Axis, query_rank: int) -> list[Projection]:
        """Lists the queries' projection, and then that of the key and the heads' weights."""
        name, queries = "self_attn.indexer", Axis(self.heads * self.head_dim)
        keys = {f"{name}.wk": Axis(self.head_dim), f"{name}.weights_proj": Axis(self.heads)}
        return [Projection({f"{name}.wq_b": queries}, Axis(query_rank)), Projection(keys, hidden, precise=True)]


class LatentAttention(MixerSpec, frozen=True):
    """Describes attention whose keys and values are all projections of one vector for each token.

    The ranks share the heads. Each computes and caches the whole of that vector.
    """

    heads: int
    kv_rank: int
    query_rank: int  # 0 if the queries are not compressed
    key_dim: int  # the part of a head's key that is not rotated
    value_dim: int
    rope: Rope
    scale: float
    bias: bool = False  # the compressing projections and the output have one
    picked: int = 0  # the positions that a token attends to; 0 is all of them
    indexer: Indexer | None = None  # with none, a sparse layer takes the picks of the last layer that has one

    @property
    def rotary_dim(self) -> int:
        return 2 * len(self.rope.frequencies)

    def head_axis(self, width: int) -> Heads:
        return Heads(self.heads * width, width, self.heads, self.heads, is_kv=False)

    def own_heads(self, rank: int, tp: int) -> int:
        return len(self.head_axis(1).span(rank, tp))

    def projections(self, hidden: Axis) -> list[Projection]:
        """Lists the compressing projection, the queries', the keys' and values', the output and any indexer's.

        kv_b_proj is multiplied only as the floats that are derived from it, so quantizing it would gain no speed.
        """
        compressed = {"self_attn.q_a_proj": Axis(self.query_rank)} if self.query_rank else {}
        compressed["self_attn.kv_a_proj_with_mqa"] = Axis(self.kv_rank + self.rotary_dim)
        query, source = ("q_b_proj", Axis(self.query_rank)) if self.query_rank else ("q_proj", hidden)
        expanded = self.head_axis(self.key_dim + self.value_dim)
        return [
            Projection(compressed, hidden, self.bias),
            Projection({f"self_attn.{query}": self.head_axis(self.key_dim + self.rotary_dim)}, source),
            Projection({"self_attn.kv_b_proj": expanded}, Axis(self.kv_rank), precise=True),
            Projection({"self_attn.o_proj": hidden}, self.head_axis(self.value_dim), self.bias),
            *(self.indexer.projections(hidden, self.query_rank) if self.indexer else ()),
        ]

    def derived_weights(self, rank: int, tp: int) -> int:
        return self.own_heads(rank, tp) * (self.key_dim + self.value_dim) * self.kv_rank

    def caches(self, rank: int, tp: int) -> tuple[CacheSpec, ...]:
        latents = PagedLatent(self.kv_rank + self.rotary_dim, self.picked, quantizable=True)
        return (latents, PagedLatent(self.indexer.head_dim)) if self.indexer else (latents,)

    def check(self, earlier: Sequence[MixerSpec | None]) -> None:
        check_size("kv_lora_rank", self.kv_rank, most=MAX_RANK)
        check_size("q_lora_rank", self.query_rank, least=1 if self.indexer else 0)
        check_size("v_head_dim", self.value_dim, most=MAX_HEAD_DIM)
        check_gain("mscale_all_dim", self.scale)
        if self.indexer:
            check_size("index_topk", self.picked, most=MAX_PICKED)
            check_size("index_n_heads", self.indexer.heads, most=MAX_INDEX_HEADS)
            check_size("index_head_dim", self.indexer.head_dim, self.rotary_dim, MAX_INDEX_HEAD_DIM)
        elif self.picked and not earlier:
            raise SetupError("The config's indexer_types begins with 'shared'. The first layer has none to share.")

    def borrows_from(self, layer: int) -> int:
        return layer - 1 if self.picked and not self.indexer else layer

    def workspace_floats(self, rank: int, tp: int) -> int:
        head = 2 * self.kv_rank + self.key_dim + self.rotary_dim + self.value_dim
        floats = self.own_heads(rank, tp) * head + 3 * self.query_rank + self.kv_rank + self.rotary_dim
        if indexer := self.indexer:
            floats += (indexer.heads + 2) * (indexer.head_dim + 2) + 2 * self.picked + SCORES_A_TOKEN
        return floats

    def attention_ops(self, rank: int, tp: int) -> int:
        return 2 * self.own_heads(rank, tp) * (2 * self.kv_rank + self.rotary_dim)

    @property
    def ropes(self) -> dict[Rope, int]:
        return {self.rope: self.rotary_dim}
