"""Defines the quantization schemes, which give the precision in which each matrix is held."""

from msgspec import Struct

from shardline_core.errors import SetupError

LAYER_TABLE = "model.embed_tokens_per_layer"


class Precision(Struct, frozen=True, omit_defaults=True):
    """Describes integers of `bits`, with a float16 scale for each `group` columns of a row."""

    bits: int
    group: int
    floating: bool = False  # float8 e4m3 in place of integers
    average: float | None = None  # bytes per weight of an imported checkpoint; the fields above are then approximate
    experts: float | None = None  # the same for its routed experts alone, if they are much narrower than the rest

    @property
    def name(self) -> str:
        return "fp8" if self.floating else f"int{self.bits}-{self.group}"

    @property
    def bytes_per_weight(self) -> float:
        return self.average or self.bits / 8 + 2 / self.group


INT8 = Precision(8, 32)
INT4 = Precision(4, 32)
FP8 = Precision(8, 128, floating=True)


class Scheme(Struct, frozen=True, omit_defaults=True):
    """Gives the precision of each of a model's matrices. A precision of None keeps the model's dtype."""

    name: str
    layers: Precision | None = None
    vocabulary: Precision | None = None  # the embedding and the LM head
    wider: dict[str, int] = {}  # the layers' matrices that stay in int8, with the number of weights in each
    imported: bool = False  # another program quantized it, so each matrix keeps the form that it came in
    calibrated: bool = False  # --calibrate did, and it is then imported too

    def precision(self, matrix: str, precise: bool = False) -> Precision | None:
        """Gives a matrix's precision. One that is `precise`, such as an MoE router, is never quantized."""
        if precise:
            return None
        if matrix == LAYER_TABLE:
            return self.vocabulary
        return INT8 if matrix in self.wider else self.layers

    def describe(self) -> str:
        """Returns the scheme's name, and lists the matrices that are held in more bits than that name says."""
        if self.calibrated:
            return f"{self.name}, calibrated"
        if self.imported or self.layers is None or self.layers == self.vocabulary:
            return self.name
        layers: dict[str, list[str]] = {}
        for matrix in (each for each in self.wider if ".layers." in each):
            layer, _, kind = matrix.partition(".layers.")[2].partition(".")
            layers.setdefault(kind, []).append(layer)
        wider = "".join(f"; {kind} of layers {', '.join(numbers)}" for kind, numbers in layers.items())
        wider += "".join(f"; {matrix}" for matrix in self.wider if ".layers." not in matrix)
        return f"{self.layers.name}, with int8 for the embedding and head{wider}"


AUTO = Scheme("auto", INT4, INT8)  # `wider` is filled in once the sensitivities are measured
# The embedding and the LM head stay in int8 in every scheme, because int4 there adds a fifth or more to int4's error.
SCHEMES = (
    Scheme("none"),
    Scheme("int8", INT8, INT8),
    *(Scheme(f"int4-{group}", Precision(4, group), INT8) for group in (32, 64, 128)),
    Scheme("fp8", FP8, INT8),
    AUTO,
)


def parse_scheme(text: str) -> Scheme:
    """Returns the scheme that `--quantize` names. It also takes torchao's spellings, such as int8wo."""
    name = text.lower().replace("wo", "", 1)
    for scheme in SCHEMES:
        if scheme.name == name:
            return scheme
    raise SetupError(f"--quantize {text} is not a scheme. Use one of {', '.join(scheme.name for scheme in SCHEMES)}.")
