"""Describes an encoder, and how a model's last hidden states become an embedding or a score."""

from typing import Literal

from shardline_workers.models.specs.base import Spec

Mode = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]  # sentence-transformers'
Shapes = dict[str, tuple[int, ...]]


class Encoder(Spec, frozen=True):
    """Describes what a model that reads its whole text at once has besides its layers. Its norms are LayerNorms."""

    norm_bias: bool = True
    final_norm: bool = False
    positions: int = 0  # the rows of its table of positions, if it has one
    token_types: int = 0  # likewise
    padding_token: int | None = None  # RoBERTa's. Its position is this number, and the other tokens count on from it


class Dense(Spec, frozen=True):
    """Describes a linear layer over the pooled vector."""

    module: str
    inputs: int
    outputs: int
    bias: bool = True
    activation: str = "identity"
    residual: bool = False  # its input is added to its result, through a matrix if their widths differ

    @property
    def tensors(self) -> Shapes:
        matrix = self.outputs, self.inputs
        shapes: Shapes = {"weight": matrix, "bias": (self.outputs,), "residual": matrix}
        held = {"weight": True, "bias": self.bias, "residual": self.residual and self.inputs != self.outputs}
        return {f"{self.module}.{name}": shape for name, shape in shapes.items() if held[name]}


class LayerNorm(Spec, frozen=True):
    """Describes a LayerNorm of the pooled vector."""

    module: str
    width: int
    bias: bool = True
    eps: float = 1e-5

    @property
    def tensors(self) -> Shapes:
        return {f"{self.module}.{name}": (self.width,) for name in ("weight", "bias")[: 1 + self.bias]}


class Normalize(Spec, frozen=True):
    """Scales the pooled vector to a length of 1."""

    @property
    def tensors(self) -> Shapes:
        return {}


Stage = Dense | LayerNorm | Normalize


class StoredTensor(Spec, frozen=True):
    """Holds a stage's tensor that came in a file beside the checkpoint."""

    name: str
    data: bytes  # float32

    def __repr__(self) -> str:
        return f"StoredTensor({self.name})"


class Pooler(Spec, frozen=True):
    """Describes what takes the LM head's place in a model that embeds or reranks."""

    task: Literal["embed", "rerank"]
    modes: tuple[Mode, ...]  # their results are joined
    stages: tuple[Stage, ...] = ()
    tokens: tuple[int, ...] = ()  # if there are any, the score is the first one's logit, less any second one's
    normalize: bool = False  # at the end, unless a request says otherwise
    activation: str = "identity"  # of a score
    dimensions: int = 0  # the embedding is cut to so many at the very end; 0 keeps all
    stored: tuple[StoredTensor, ...] = ()

    @property
    def checkpoint_tensors(self) -> Shapes:
        """Lists the stages' tensors that are part of the checkpoint."""
        beside = {each.name for each in self.stored}
        return {name: shape for stage in self.stages for name, shape in stage.tensors.items() if name not in beside}
