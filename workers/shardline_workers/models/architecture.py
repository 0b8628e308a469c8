"""A model as data: a list of layer specs, each with its mixer, feed-forward and norms. It imports no torch."""

import re
from collections import Counter
from functools import cached_property

from shardline_core.errors import SetupError
from shardline_workers.models.axes import Axis, Split, Units
from shardline_workers.models.eager import Eager
from shardline_workers.models.specs.attention import Attention
from shardline_workers.models.specs.base import Fused, Projection, Spec
from shardline_workers.models.specs.feed_forward import Mlp, MoE
from shardline_workers.models.specs.latent import LatentAttention
from shardline_workers.models.specs.pooling import Encoder, Pooler
from shardline_workers.models.specs.recurrent import GatedDeltaNet, Mamba2, ShortConv
from shardline_workers.models.specs.vision import Vision

# Every kind of `MixerSpec`, so that a message with one can be decoded.
Mixer = Attention | LatentAttention | GatedDeltaNet | Mamba2 | ShortConv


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
    """Names a layer's norms. One that comes after a block applies to its result, or in an encoder, to the residual."""

    before_mixer: str | None = None
    after_mixer: str | None = None
    before_feed_forward: str | None = None
    after_feed_forward: str | None = None


class LayerSpec(Spec, frozen=True):
    """Describes one decoder layer. It may lack either block, and then names no norms for that block."""

    mixer: Mixer | None
    feed_forward: Mlp | MoE | None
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
    draft_layers: int = 0  # the layers for multi-token prediction (MTP) that a checkpoint may store after the others
    mtp_layers: tuple[LayerSpec, ...] = ()  # set if its MTP head is held. That changes no answer, nor the version
    eager: Eager | None = None  # set if the eager runner serves it, and then there are no layer specs
    vision: Vision | None = None  # set if it takes images. It changes no answer to text, nor the weights version
    encoder: Encoder | None = None  # set if it is one, and then it has a pooler
    pooler: Pooler | None = None  # set if it embeds or reranks

    @property
    def task(self) -> str:
        return self.pooler.task if self.pooler else "generate"

    @property
    def has_lm_head(self) -> bool:
        return not self.pooler or bool(self.pooler.tokens)

    @property
    def layer_input(self) -> LayerInput | None:
        """Returns the per-layer embedding, which is alike in all layers."""
        return self.layer_specs[0].layer_input if self.layer_specs else None

    @property
    def attentions(self) -> list[Attention]:
        """Lists the mixers that are plain attention."""
        return [spec.mixer for spec in self.layer_specs if isinstance(spec.mixer, Attention)]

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

    @property
    def layer_count(self) -> int:
        return self.eager.layers if self.eager else len(self.layer_specs)

    @cached_property
    def kinds(self) -> Counter[LayerSpec]:
        """Counts the layers of each kind, with those of any MTP head."""
        return Counter(self.layer_specs + self.mtp_layers)

    @property
    def mtp_projection(self) -> Projection:
        """Gives the matrix that merges a token's embedding with a hidden state, into the MTP head's input."""
        return Projection({"eh_proj": Axis(self.hidden)}, Split(2 * self.hidden))

    @property
    def mtp_columns(self) -> Axis:
        """Says which columns of the hidden states each rank caches for the MTP head."""
        return Units(self.hidden, self.hidden)

    def output_axis(self, module: str) -> Axis | None:
        """Finds the rows of a layer's matrix, such as model.layers.0.self_attn.q_proj, if the model has it."""
        layer, name = self.locate(module)
        projections = layer.projections(Axis(self.hidden)) if layer else []
        return next((each.outputs[name] for each in projections if name in each.outputs), None)

    @cached_property
    def fused(self) -> dict[str, Fused]:
        """Describes the mixers' modules that a checkpoint may store fused. They and their parts have whole names."""
        found = {}
        for stack, layers in (("model", self.layer_specs), ("mtp", self.mtp_layers)):
            for index, layer in enumerate(layers):
                for name, module in layer.mixer.fused.items() if layer.mixer else ():
                    parts = {f"{stack}.layers.{index}.{part}": rows for part, rows in module.parts.items()}
                    found[f"{stack}.layers.{index}.{name}"] = module._replace(parts=parts)
        return found

    def expert_count(self, module: str) -> int:
        """Counts the routed experts of the layer that holds a module."""
        layer, _ = self.locate(module)
        return layer.feed_forward.count if layer and isinstance(layer.feed_forward, MoE) else 0

    def locate(self, module: str) -> tuple[LayerSpec | None, str]:
        """Returns the layer that holds a module, if any does, and the module's name within it."""
        match = re.fullmatch(r"(?:model|mtp)\.layers\.(\d{1,9})\.(.*)", module)
        layers = self.mtp_layers if module.startswith("mtp.") else self.layer_specs
        if not match or int(match[1]) >= len(layers):
            return None, module
        return layers[int(match[1])], match[2]
