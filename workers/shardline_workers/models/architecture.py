"""A model as data: a list of layer specs, each with its mixer, feed-forward and norms. It imports no torch.

Defaults are Llama's, and are left out of the weights version, so a new field changes no existing model's version.
"""

import re
from collections import Counter
from functools import cached_property
from typing import Literal, NamedTuple

from msgspec import Struct

from shardline_core.errors import SetupError
from shardline_workers.kv_cache.spec import PagedKv
from shardline_workers.models.axes import Axis, Heads, Split
from shardline_workers.models.eager import Eager


class Spec(Struct, frozen=True, tag=True):
    """Makes every spec hashable, so that layers that are alike count as one kind."""


class Projection(NamedTuple):
    """Describes the stacked matrices of one matmul. Names follow the layer's, and {} is an expert's index."""

    outputs: dict[str, Axis]
    inputs: Axis
    bias: bool = False
    copies: int = 1  # one for each expert
    active: int = 1  # the copies that one token goes through


class Rope(Spec, frozen=True):
    """Describes a rotary position embedding."""

    frequencies: tuple[float, ...]  # one for each pair of a head's dimensions that rotates, with any scaling applied
    gain: float = 1.0  # multiplies the cosines and sines
    long_frequencies: tuple[float, ...] = ()  # LongRoPE's, for a sequence longer than `Architecture.short_tokens`
    interleaved: bool = False  # a pair is two neighbours, and not one dimension from each half


NO_ROPE = Rope((0.0,))  # a rotation by zero changes nothing


class QueryScaling(Spec, frozen=True):
    """Sharpens attention in a long context: queries are multiplied by 1 + beta * log(1 + position // period)."""

    beta: float
    period: int
    first_position: int = 0  # the number that the first token has in that formula


class Attention(Spec, frozen=True):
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

    @property
    def query_axis(self) -> Heads:
        return Heads(self.heads * self.head_dim, self.head_dim, self.heads, self.kv_heads, is_kv=False)

    @property
    def kv_axis(self) -> Heads:
        return Heads(self.kv_heads * self.head_dim, self.head_dim, self.heads, self.kv_heads, is_kv=True)

    def projections(self, hidden: Axis) -> list[Projection]:
        names = "q" if self.kv_source is not None else "qk" if self.keys_as_values else "qkv"
        qkv: dict[str, Axis] = {f"self_attn.{x}_proj": self.query_axis if x == "q" else self.kv_axis for x in names}
        output = Projection({"self_attn.o_proj": hidden}, self.query_axis, self.output_bias)
        return [Projection(qkv, hidden, self.qkv_bias), output]

    def cache(self, rank: int, tp: int) -> PagedKv:
        return PagedKv(self.kv_axis.heads(rank, tp), self.head_dim, self.window, self.chunked)


class Swiglu(Spec, frozen=True):
    """Gives the parameters of the ops' `ClampedSwiglu`."""

    alpha: float
    limit: float


class Mlp(Spec, frozen=True):
    """Describes a gated MLP."""

    width: int
    activation: str | Swiglu = "silu"
    bias: bool = False

    def projections(self, hidden: Axis, name: str = "mlp", copies: int = 1, active: int = 1) -> list[Projection]:
        width = Split(self.width)
        return [
            Projection({f"{name}.gate_proj": width, f"{name}.up_proj": width}, hidden, self.bias, copies, active),
            Projection({f"{name}.down_proj": hidden}, width, self.bias, copies, active),
        ]


class Router(Spec, frozen=True):
    """Describes how a token's experts are chosen and weighted. The ops' `RouterRule` has the details."""

    bias: bool = False  # its matrix has one
    sigmoid: bool = False
    correction: bool = False  # a learned bias takes part in the choice, and not in the weights
    groups: int = 1
    kept_groups: int = 1
    gain: float = 1.0  # multiplies every weight
    weighs_inputs: bool = False
    gates_shared: bool = True  # it also gives the shared expert's weight, which is otherwise 1


class MoE(Spec, frozen=True):
    """Describes a mixture of experts. Every rank holds a slice of every expert, so their work is always even."""

    expert: Mlp
    count: int
    chosen: int  # for each token
    shared: Mlp | None = None  # an expert that every token goes through
    normalized: bool = True  # the chosen experts' weights sum to 1
    routing: Router = Router()
    beside: Mlp | None = None  # Gemma 4's dense MLP. It, the experts and the router then have norms of their own

    def projections(self, hidden: Axis) -> list[Projection]:
        """Lists any dense MLP's and then the routed experts'. The router is apart, as it is never quantized."""
        dense = self.beside.projections(hidden) if self.beside else []
        shared = self.shared.projections(hidden, "mlp.shared_expert") if self.shared else []
        return [*dense, *shared, *self.expert.projections(hidden, "mlp.experts.{}", self.count, self.chosen)]

    def router(self, hidden: Axis) -> Projection:
        shared = {"mlp.shared_expert_gate": Axis(1)} if self.shared and self.routing.gates_shared else {}
        return Projection({"mlp.gate": Axis(self.count)} | shared, hidden, self.routing.bias)


class LayerInput(Spec, frozen=True):
    """Describes Gemma 4's per-layer embedding, which a layer gates and adds to the residual after its feed-forward."""

    width: int
    vocab_size: int
    activation: str

    def projections(self, hidden: Axis) -> list[Projection]:
        width = Axis(self.width)
        return [
            Projection({"per_layer_input_gate": width}, hidden),
            Projection({"per_layer_projection": hidden}, width),
        ]

    def model_projection(self, hidden: Axis, layers: int) -> Projection:
        """Gives the one matrix that makes every layer's input from a token's embedding."""
        return Projection({"per_layer_model_projection": Axis(layers * self.width)}, hidden)


class Norms(Spec, frozen=True):
    """Names a layer's RMSNorms. One that comes after a block applies before the residual is added."""

    before_mixer: str | None = None
    after_mixer: str | None = None
    before_feed_forward: str | None = None
    after_feed_forward: str | None = None


class LayerSpec(Spec, frozen=True):
    """Describes one decoder layer."""

    mixer: Attention
    feed_forward: Mlp | MoE
    norms: Norms = Norms(before_mixer="input_layernorm", before_feed_forward="post_attention_layernorm")
    layer_input: LayerInput | None = None
    scaled: bool = False  # at the layer's end, a learned scalar multiplies the whole residual

    def projections(self, hidden: Axis) -> list[Projection]:
        blocks = (self.mixer, self.feed_forward, self.layer_input)
        return [each for block in blocks if block for each in block.projections(hidden)]


class Architecture(Spec, frozen=True, kw_only=True, dict=True):
    """Describes a whole model."""

    family: str
    layer_specs: tuple[LayerSpec, ...]
    hidden: int
    intermediate: int  # the config's intermediate_size, even if no layer has a dense MLP
    vocab_size: int
    max_positions: int
    norm_eps: float
    tied_embeddings: bool
    short_tokens: int = 0  # under LongRoPE, a longer sequence takes the long frequencies at every position
    embedding_gain: float = 1.0
    residual_gain: float = 1.0  # multiplies what a layer adds
    logit_gain: float = 1.0
    logit_softcap: float = 0.0
    norm_offset: float = 0.0  # is added to every norm's weight
    draft_layers: int = 0  # the checkpoint's layers for multi-token prediction. They follow the others, and are unused
    eager: Eager | None = None  # set if the eager runner serves it, and then there are no layer specs

    @property
    def layer_input(self) -> LayerInput | None:
        """Returns the per-layer embedding, which is alike in all layers."""
        return self.layer_specs[0].layer_input if self.layer_specs else None

    @property
    def model_impl(self) -> str:
        """Names the runner as --model-impl does."""
        return "transformers" if self.eager else "shardline"

    @property
    def lacks(self) -> tuple[str, ...]:
        return self.eager.lacks if self.eager else ()

    def require_native(self, action: str) -> None:
        """Refuses an action, such as "be saved", that the eager runner cannot do."""
        if self.eager:
            raise SetupError(
                f"This {self.family} model cannot {action} under the eager runner, which runs it with transformers' "
                "code. Only Shardline's own model families can."
            )

    @cached_property
    def kinds(self) -> Counter[LayerSpec]:
        """Counts the layers of each kind."""
        return Counter(self.layer_specs)

    @cached_property
    def projections(self) -> list[tuple[Projection, int]]:
        """Lists the projections of each kind of layer, with the number of layers of that kind."""
        hidden, inputs = Axis(self.hidden), self.layer_input
        own = [(inputs.model_projection(hidden, len(self.layer_specs)), 1)] if inputs else []
        return [(each, count) for kind, count in self.kinds.items() for each in kind.projections(hidden)] + own

    def output_axis(self, module: str) -> Axis | None:
        """Finds the rows of a layer's matrix, such as model.layers.0.self_attn.q_proj, if the model has it."""
        layer, name = self.locate(module)
        projections = layer.projections(Axis(self.hidden)) if layer else []
        return next((each.outputs[name] for each in projections if name in each.outputs), None)

    def expert_count(self, module: str) -> int:
        """Counts the routed experts of the layer that holds a module."""
        layer, _ = self.locate(module)
        return layer.feed_forward.count if layer and isinstance(layer.feed_forward, MoE) else 0

    def locate(self, module: str) -> tuple[LayerSpec | None, str]:
        """Returns the layer that holds a module, if any does, and the module's name within it."""
        match = re.fullmatch(r"model\.layers\.(\d{1,9})\.(.*)", module)
        if not match or int(match[1]) >= len(self.layer_specs):
            return None, module
        return self.layer_specs[int(match[1])], match[2]
