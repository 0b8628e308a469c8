"""Builds a decoder from its layer specs, and defines its forward pass over the ops."""

from collections.abc import Sequence

from torch import Tensor

from shardline_kernels.ops import Group, Ops
from shardline_workers.kv_cache.spec import PagedLatent
from shardline_workers.models.architecture import LayerSpec
from shardline_workers.models.axes import Axis
from shardline_workers.models.blocks.feed_forward import Mlp, MlpBesideMoE, MoE
from shardline_workers.models.blocks.layer_inputs import LayerInputGate, LayerInputs
from shardline_workers.models.blocks.mixers import Mixer, build_mixer
from shardline_workers.models.encoder import Encoder
from shardline_workers.models.layers import Layers, Norm
from shardline_workers.models.sharding import Shard
from shardline_workers.models.specs import feed_forward as specs


def build_model(shard: Shard, group: Group | None = None, max_positions: int = 1) -> "Decoder | Encoder":
    """Declares one rank's part of a model, with no data. The loader fills its `layers`."""
    layers, encoder = Layers(shard, group, max_positions), shard.architecture.encoder
    return Encoder(encoder, layers) if encoder else Decoder(layers)


def whole_layers(layers: Layers) -> Layers:
    """Declares the layers of all stages, against which a checkpoint or an adapter is checked."""
    return build_model(Shard(layers.shard.architecture)).layers if layers.shard.cuts else layers


class DecoderLayer:
    """Runs one layer in two halves. A block's result is added to the residual by the norm of the next block."""

    def __init__(
        self, prefix: str, spec: LayerSpec, eps: float, layers: Layers, earlier: Sequence[Mixer | None]
    ) -> None:
        def norm(name: str | None) -> Norm | None:
            return layers.norm(f"{prefix}.{name}", eps, layers.hidden) if name else None

        self._layers, norms = layers, spec.norms
        self._before_mixer, self._after_mixer = norm(norms.before_mixer), norm(norms.after_mixer)
        self.mixer = build_mixer(prefix, spec.mixer, layers, earlier) if spec.mixer else None
        self._before_mlp, self._after_mlp = norm(norms.before_feed_forward), norm(norms.after_feed_forward)
        self._mlp = _feed_forward(prefix, spec.feed_forward, eps, layers) if spec.feed_forward else None
        self._input_gate = LayerInputGate(prefix, spec.layer_input, eps, layers) if spec.layer_input else None
        self._scalar = layers.vector(f"{prefix}.layer_scalar", Axis(1)) if spec.scaled else None

    def mix(self, ops: Ops, x: Tensor | None, residual: Tensor) -> Tensor | None:
        """Runs the mixer up to its output projection, after which no row needs any other. With none, it returns x."""
        return self.mixer(ops, _block_input(ops, self._before_mixer, x, residual)) if self.mixer else x

    def feed_forward(self, ops: Ops, x: Tensor | None, residual: Tensor, layer_input: Tensor | None) -> Tensor | None:
        """Runs the rest of the layer on what `mix` returned, and returns what is yet to be added to the residual."""
        if self.mixer and x is not None:
            x = _normed(ops, self._after_mixer, self._layers.all_reduce(ops, self.mixer.output(ops, x)))
        if not self._mlp:
            return x
        x = _block_input(ops, self._before_mlp, x, residual)
        if isinstance(self._mlp, MlpBesideMoE):
            x = self._mlp(ops, x, residual)
        else:
            x = self._layers.all_reduce(ops, self._mlp(ops, x))
        x = _normed(ops, self._after_mlp, x)
        if self._input_gate and layer_input is not None:
            ops.add(x, residual)
            x = self._input_gate(ops, residual, layer_input)
        if not self._scalar:
            return x
        ops.add(x, residual)
        _scaled(ops, residual, float(self._scalar.weight))
        return None


class MtpHead:
    """Runs a checkpoint's head for multi-token prediction (MTP), as a pass of its own over the model's block tables.

    Its row at position p takes the model's last hidden state at p and the token at p + 1, and scores the token at
    p + 2. The model caches those states, and each rank holds a share of their columns. The head's own state stands in
    for the model's at p + 1, which the model has yet to run, so the head can go on from its own draft.
    """

    def __init__(self, layers: Layers) -> None:
        self._layers, model = layers, layers.shard.architecture
        self._columns = layers.shard.span(model.mtp_columns)
        self._states = layers.cache(PagedLatent(len(self._columns)))
        self._token_norm, self._state_norm, self._norm = (
            layers.norm(f"mtp.{name}", model.norm_eps, layers.hidden) for name in ("enorm", "hnorm", "norm")
        )
        self._merge = layers.linear("mtp", model.mtp_projection)
        self._stack = [
            DecoderLayer(f"mtp.layers.{index}", spec, model.norm_eps, layers, ())
            for index, spec in enumerate(model.mtp_layers)
        ]

    def store(self, ops: Ops, states: Tensor, ahead: bool = False) -> None:
        ops.store_rows(states, self._columns.start, self._states.cache, ahead)

    def __call__(self, ops: Ops) -> Tensor:
        """Returns the logits, [logit rows, vocabulary]. Only the first layer has a mixer."""
        layers = self._layers
        states = layers.all_reduce(ops, ops.load_rows(self._states.cache, self._columns.start, layers.hidden.size))
        tokens = self._token_norm(ops, None, layers.vocabulary.embed(ops))
        both, own = ops.concat(tokens, self._state_norm(ops, None, states)), layers.shard.span(self._merge.inputs)
        residual = layers.all_reduce(ops, self._merge(ops, ops.columns(both, own.start, own.stop)))
        x, residual = _selected(ops, self._stack[0].mix(ops, None, residual)), ops.select(residual)
        for layer in self._stack:
            x = layer.feed_forward(ops, x, residual, None)
        self.store(ops, states := self._norm(ops, x, residual), ahead=True)
        return layers.vocabulary.logits(ops, states)


class Decoder:
    """Runs the forward pass: the embedding, the layers, the final norm and the LM head.

    The residual is held divided by its gain, which a pre-norm sees only in its epsilon, so no layer has to scale.
    A pipeline stage runs only its own part of all this, and sends the residual on.
    """

    def __init__(self, layers: Layers) -> None:
        self._model = model = layers.shard.architecture
        self.layers = layers
        eps = model.norm_eps / model.residual_gain**2
        self._inputs = LayerInputs(model.layer_input, layers) if model.layer_input else None
        self._stack: dict[int, DecoderLayer] = {}
        own, is_last = layers.shard.layers, layers.shard.is_last
        for index in own:
            earlier = [None] * own.start + [layer.mixer for layer in self._stack.values()]
            self._stack[index] = DecoderLayer(f"model.layers.{index}", model.layer_specs[index], eps, layers, earlier)
        self._norm = layers.norm("model.norm", eps, layers.hidden) if is_last else None
        self._levels = model.vision.levels if model.vision else 0
        last_mixer = max((index for index, layer in self._stack.items() if layer.mixer), default=own.start)
        self.mtp = MtpHead(layers) if layers.shard.mtp_layers else None
        # After the last mixer every token is cached, and only the logit rows go on, unless images are yet to be added
        # or an MTP head needs every row's state.
        self._selecting = last_mixer if is_last and last_mixer + 1 >= self._levels and not self.mtp else None

    def __call__(self, ops: Ops) -> Tensor:
        """Returns the logits, [logit rows, vocabulary], or with no LM head, those rows' last hidden states.

        A stage before the last returns what it sends on, with a row for each token.
        """
        x, (residual, terms) = None, self._begin(ops)
        for index, layer in self._stack.items():
            mixed = layer.mix(ops, x, residual)
            own = self._inputs.take(ops, terms, index) if self._inputs and terms else None
            if index == self._selecting:
                mixed, residual, own = _selected(ops, mixed), ops.select(residual), _selected(ops, own)
            x = layer.feed_forward(ops, mixed, residual, own)
            if index + 1 < self._levels:
                ops.embed_images(residual, index + 1)
        if not self._norm:
            residual = _block_input(ops, None, x, residual)  # the next norm would add them with the same rounding
            carried = self._inputs.pack(ops, residual, terms) if self._inputs and terms else residual
            return self.layers.outgoing(ops, carried)
        states = self._norm(ops, x, residual)
        if self.mtp:
            self.mtp.store(ops, states)
        states = ops.select(states) if self._selecting is None else states
        if not self._model.has_lm_head:
            return states
        return self.layers.vocabulary.logits(ops, _scaled(ops, states, self._model.logit_gain))

    def _begin(self, ops: Ops) -> tuple[Tensor, tuple[Tensor, Tensor] | None]:
        """Gives the residual before the stage's first layer, and the terms of any per-layer inputs."""
        if self.layers.shard.is_first:
            residual = self._embed(ops)
            return residual, self._inputs.terms(ops, residual) if self._inputs else None
        carried = self.layers.receive(ops)
        return self._inputs.unpack(ops, carried) if self._inputs else (carried, None)

    def _embed(self, ops: Ops) -> Tensor:
        """Gives the first residual. An image's rows do not take the embedding's gain."""
        model, x = self._model, self.layers.vocabulary.embed(ops)
        if not model.vision:
            return _scaled(ops, x, model.embedding_gain / model.residual_gain)
        ops.embed_images(_scaled(ops, x, model.embedding_gain), 0)
        return _scaled(ops, x, 1 / model.residual_gain)


def _feed_forward(prefix: str, spec: specs.Mlp | specs.MoE, eps: float, layers: Layers) -> Mlp | MoE | MlpBesideMoE:
    if isinstance(spec, specs.Mlp):
        return Mlp(prefix, spec, layers)
    return MlpBesideMoE(prefix, spec.beside, spec, eps, layers) if spec.beside else MoE(prefix, spec, layers)


def _block_input(ops: Ops, norm: Norm | None, x: Tensor | None, residual: Tensor) -> Tensor:
    """Adds x to the residual in place, and returns the sum, normalized if the block has a norm before it."""
    if norm:
        return norm(ops, x, residual)
    if x is not None:
        ops.add(x, residual)
    return residual


def _selected(ops: Ops, x: Tensor | None) -> Tensor | None:
    return None if x is None else ops.select(x)


def _normed(ops: Ops, norm: Norm | None, x: Tensor) -> Tensor:
    return norm(ops, None, x) if norm else x


def _scaled(ops: Ops, x: Tensor, gain: float) -> Tensor:
    if gain != 1:
        ops.scale(x, gain)
    return x
