"""Describes a model's vision tower, and how its output enters the language model."""

from typing import Literal

from msgspec import Struct

from shardline_core.placeholders import BudgetRule, FixedRule, ImageRule

TowerKind = Literal["qwen", "gemma3", "gemma4", "idefics3"]

EMBEDDING_CACHE_BYTES = 256 << 20


class Vision(Struct, frozen=True, kw_only=True):
    """Names transformers' vision tower for a model. Rank 0 holds all of it, and it is never quantized."""

    kind: TowerKind
    config: str  # the whole model's, as JSON
    weights: int  # an estimate of their number
    levels: int = 1  # the first replaces a token's embedding, and level i is added after the first i layers
    bidirectional: Literal["none", "sliding", "all"] = "none"  # the layers in which a row sees all of its image
    filler: int | None = None  # the token that per-layer embeddings look up for an image's rows
    # These come from the processor's files. Without them, only sizing and planning can use the spec.
    processor: str = ""  # the image processor's settings, as JSON
    rule: ImageRule | None = None

    def is_bidirectional(self, sliding: bool) -> bool:
        return self.bidirectional == "all" or (sliding and self.bidirectional == "sliding")

    @property
    def whole_rows(self) -> int:
        """The most rows that must be in one chunk because they see each other."""
        return self.rule.rows if self.bidirectional != "none" and isinstance(self.rule, FixedRule | BudgetRule) else 0
