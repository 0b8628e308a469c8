"""Quantization schemes: the precision in which each matrix is held."""

from msgspec import Struct

from shardline_workers.errors import SetupError


class Precision(Struct, frozen=True):
    """Integers of `bits`, with a float16 scale for each `group` columns of a row."""

    bits: int
    group: int

    @property
    def bytes_per_weight(self) -> float:
        return self.bits / 8 + 2 / self.group


INT8 = Precision(8, 32)


class Scheme(Struct, frozen=True):
    """A precision of None keeps the model's dtype."""

    name: str
    layers: Precision | None = None
    vocabulary: Precision | None = None  # the embedding and the output head, which lose most at 4 bits


SCHEMES = (
    Scheme("none"),
    Scheme("int8", INT8, INT8),
    *(Scheme(f"int4-{g}", Precision(4, g), INT8) for g in (32, 64, 128)),
)


def parse_scheme(text: str) -> Scheme:
    """Also takes torchao's spellings, such as int8wo and int4wo-128."""
    name = text.lower().replace("wo", "", 1)
    if name == "fp8":
        raise SetupError(f"--quantize {text} needs a GPU, which is not supported yet. Use int8.")
    for scheme in SCHEMES:
        if scheme.name == name:
            return scheme
    raise SetupError(f"--quantize {text} is not a scheme. Use one of {', '.join(scheme.name for scheme in SCHEMES)}.")
