"""Describes multi-head and grouped-query attention."""

from collections.abc import Sequence
from typing import Literal

from shardline_core.errors import SetupError
from shardline_workers.kv_cache.spec import CacheSpec, PagedKv
from shardline_workers.models.axes import Axis, Heads
from shardline_workers.models.specs.base import (
    NO_ROPE,
    Fused,
    MixerSpec,
    Projection,
    Rope,
    Spec,
    check_gain,
    check_size,
)

QUERY, GATE = "self_attn.q_proj_query", "self_attn.q_proj_gate"  # the parts of a gated q_proj


class QueryScaling(Spec, frozen=True):
    """Sharpens attention in a long context: queries are multiplied by 1 + beta * log(1 + position // period)."""

    beta: float
    period: int
    first_position: int = 0  # the number that the first token has in that formula


class Attention(MixerSpec, frozen=True):
    """Describes multi-head or grouped-query attention."""

    heads: int
    kv_heads: int
    head_dim: int
    rope: Rope
    window: int = 0  # the positions that a token attends to; 0 is all of them
    scale: float | None = None  # None is head_dim^-0.5
    qkv_bias: bool = False
    output_bias: bool = False
    # What one RMSNorm of the queries or the keys covers. A weightless one covers a head.
    qk_norm: Literal["head", "projection", "weightless"] | None = None
    value_norm: bool = False  # each head of the values takes a weightless RMSNorm. It needs a `qk_norm` of heads
    keys_as_values: bool = False  # there is no v_proj, and k_proj's output serves as both
    kv_source: int | None = None  # an earlier layer, whose KV this one reads in place of having any
    chunked: bool = False  # a token sees back to the last multiple of `window`
    softcap: float = 0.0
    sinks: bool = False  # each head's softmax has one more score, which is learned
    query_scaling: QueryScaling | None = None
    gated: bool = False  # q_proj follows each head's query with a gate, whose sigmoid multiplies that head's result
    bidirectional: bool = False  # an encoder's. A token sees as far ahead as it sees back

    @property
    def query_axis(self) -> Heads:
        return Heads(self.heads * self.head_dim, self.head_dim, self.heads, self.kv_heads, is_kv=False)

    @property
    def kv_axis(self) -> Heads:
        return Heads(self.kv_heads * self.head_dim, self.head_dim, self.heads, self.kv_heads, is_kv=True)

    def projections(self, hidden: Axis) -> list[Projection]:
        names = "" if self.kv_source is not None else "k" if self.keys_as_values else "kv"
        qkv: dict[str, Axis] = {QUERY if self.gated else "self_attn.q_proj": self.query_axis}
        qkv |= {f"self_attn.{x}_proj": self.kv_axis for x in names} | ({GATE: self.query_axis} if self.gated else {})
        output = Projection({"self_attn.o_proj": hidden}, self.query_axis, self.output_bias)
        return [Projection(qkv, hidden, self.qkv_bias), output]

    def cache(self, rank: int, tp: int) -> PagedKv:
        return PagedKv(
            self.kv_axis.heads(rank, tp), self.head_dim, self.window * (not self.bidirectional), self.chunked
        )

    def caches(self, rank: int, tp: int) -> tuple[CacheSpec, ...]:
        return (self.cache(rank, tp),) if self.kv_source is None else ()

    def check(self, earlier: Sequence[MixerSpec | None]) -> None:
        check_size("num_key_value_heads", self.kv_heads)
        if self.heads % self.kv_heads:
            raise SetupError(
                f"The config's {self.heads} attention heads are not a multiple of its {self.kv_heads} KV heads."
            )
        check_size("attention_chunk_size" if self.chunked else "sliding_window", self.window, least=0)
        check_gain("attention_multiplier", self.scale)
        check_gain("attn_logit_softcapping", self.softcap or None)
        if scaling := self.query_scaling:
            check_size("floor_scale or original_max_position_embeddings", scaling.period)
            check_gain("attn_scale or llama_4_scaling_beta", scaling.beta or None)
        source = None if self.kv_source is None else earlier[self.kv_source]
        if source and source.caches(0, 1) != (self.cache(0, 1),):
            raise SetupError(
                f"The config's per_layer_config gives layer {self.kv_source} and one that shares its KV other heads."
            )

    def borrows_from(self, layer: int) -> int:
        return layer if self.kv_source is None else self.kv_source

    def workspace_floats(self, rank: int, tp: int) -> int:
        return (8 if self.gated else 4) * len(self.query_axis.span(rank, tp))

    def attention_ops(self, rank: int, tp: int) -> int:
        return 4 * len(self.query_axis.span(rank, tp))

    @property
    def fused(self) -> dict[str, Fused]:
        parts = dict.fromkeys((QUERY, GATE), self.query_axis.size)
        return {"self_attn.q_proj": Fused(parts, self.heads)} if self.gated else {}

    @property
    def ropes(self) -> dict[Rope, int]:
        return {} if self.rope == NO_ROPE else {self.rope: self.head_dim}
