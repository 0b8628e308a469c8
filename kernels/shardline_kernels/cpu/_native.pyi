import enum
from collections.abc import Callable, Sequence
from typing import Any

from numpy.typing import NDArray

PANEL: int
STRIP: int
GROUP: int
NO_MATRIX: Matrix

def instruction_sets() -> list[str]: ...
def interleave(rows: NDArray[Any], panels: NDArray[Any], first: int) -> None: ...

class Format(enum.Enum):
    f32 = 0
    f16 = 1
    bf16 = 2
    int8 = 3
    int4 = 4
    any_int4 = 5
    any_int4_halves = 6
    any_int5 = 7
    any_int6 = 8
    any_int8 = 9
    k2 = 10
    k3 = 11
    k4 = 12
    k5 = 13
    k6 = 14
    levels = 15
    k_levels = 16
    mxfp4 = 17
    nvfp4 = 18
    fp8 = 19

class Item(enum.Enum):
    i8 = 0
    f16 = 1
    bf16 = 2
    f32 = 3
    exponent = 4
    fp8 = 5

class Plane:
    def __init__(self, data: NDArray[Any], item: Item, phase: int, shift: int) -> None: ...

class Matrix:
    def __init__(
        self,
        format: Format,
        data: NDArray[Any],
        bias: NDArray[Any] | None,
        rows: int,
        columns: int,
        lead: int,
        planes: dict[str, Plane],
        sources: NDArray[Any] | None,
        levels: Sequence[int],
    ) -> None: ...

class Stack(Matrix):
    def __init__(self, parts: Sequence[Matrix]) -> None: ...

class Cache:
    def __init__(self, data: NDArray[Any], head_dim: int) -> None: ...

class Rows:
    def __init__(self, data: NDArray[Any], selected: bool) -> None: ...

class Scoring:
    def __init__(
        self, scale: float, window: int, chunked: bool, softcap: float, bidirectional: bool, ahead: int, /
    ) -> None: ...

class Activation:
    def __init__(self, name: str, gated: bool, alpha: float, limit: float, /) -> None: ...

class State:
    def __init__(self, data: NDArray[Any]) -> None: ...

class DeltaRule:
    def __init__(
        self, key_heads: int, key_dim: int, value_dim: int, rates: Sequence[float], step_bias: Sequence[float], /
    ) -> None: ...

class Ssm:
    def __init__(
        self,
        groups: int,
        head_dim: int,
        state_dim: int,
        rates: Sequence[float],
        step_bias: Sequence[float],
        skips: Sequence[float],
        step_limits: tuple[float, float],
        /,
    ) -> None: ...

class RouterRule:
    def __init__(
        self,
        chosen: int,
        normalize: bool,
        sigmoid: bool,
        bias: Sequence[float],
        groups: int,
        kept_groups: int,
        gains: Sequence[float],
        weighs_inputs: bool,
        /,
    ) -> None: ...

class Processor:
    def __init__(self, instruction_set: str, threads: int, spin: bool) -> None: ...
    def resize(self, threads: int, spin: bool) -> None: ...
    def sample(self, logits: NDArray[Any], specs: Sequence[tuple[float, int, float, float, int]]) -> list[int]: ...
    def log_sum_exp(self, logits: NDArray[Any]) -> list[float]: ...
    def read_memory(self, memory: NDArray[Any], streams: int, prefetch: bool) -> int: ...
    def multiply_only(self, format: Format, rounds: int) -> float: ...
    def quantize(
        self, weights: NDArray[Any], bits: int, group: int, values: NDArray[Any], scales: NDArray[Any]
    ) -> None: ...

class Group:
    spin: bool
    @property
    def rounds(self) -> int: ...
    @staticmethod
    def bytes(size: int) -> int: ...
    def __init__(self, memory: NDArray[Any], rank: int, size: int, timeout_seconds: float, spin: bool) -> None: ...
    def all_reduce(self, x: NDArray[Any]) -> None: ...
    def gather(self, x: NDArray[Any], widths: Sequence[int], out: NDArray[Any]) -> None: ...
    def abort(self) -> None: ...

class Program:
    def __init__(self, processor: Processor) -> None: ...
    def embed(self, table: Matrix, first_token: int, out: Rows, /) -> None: ...
    def embed_images(self, x: Rows, level: int, /) -> None: ...
    def add_norm(self, x: Rows | None, residual: Rows, weight: NDArray[Any], eps: float, out: Rows) -> None: ...
    def add_layer_norm(
        self, x: Rows | None, residual: Rows, weight: NDArray[Any], bias: NDArray[Any] | None, eps: float, out: Rows
    ) -> None: ...
    def add_table_rows(self, x: Rows, table: NDArray[Any], column: int) -> None: ...
    def linear(self, x: Rows, matrix: Matrix, out: Rows, /) -> None: ...
    def scale(self, x: Rows, factor: float, /) -> None: ...
    def scale_by_position(self, x: Rows, factors: NDArray[Any]) -> None: ...
    def softcap(self, x: Rows, cap: float, /) -> None: ...
    def copy_columns(self, x: Rows, first: int, width: int, out: Rows, to: int, /) -> None: ...
    def use_window_tables(self, on: bool, /) -> None: ...
    def store_kv(
        self,
        qkv: Rows,
        rope: NDArray[Any],
        axes: Sequence[int],
        cache: Cache,
        query: NDArray[Any] | None,
        key: NDArray[Any] | None,
        eps: float,
        value_norm: bool,
        interleaved: bool,
        kv_parts: int,
        q: Rows,
    ) -> None: ...
    def attention(self, q: Rows, cache: Cache, scoring: Scoring, sinks: Sequence[float], out: Rows, /) -> None: ...
    def experts(
        self,
        x: Rows,
        scores: Rows,
        gate_ups: Sequence[Matrix],
        downs: Sequence[Matrix],
        rule: RouterRule,
        shared: Rows | None,
        activation: Activation,
        out: Rows,
    ) -> None: ...
    def adapt(self, x: Rows, out: Rows, downs: Sequence[Matrix], ups: Sequence[Matrix], /) -> None: ...
    def adapt_embedding(self, x: Rows, tables: Sequence[Matrix], firsts: Sequence[int], /) -> None: ...
    def adapt_logits(
        self, x: Rows, logits: Rows, heads: Sequence[Matrix], firsts: Sequence[int], ends: Sequence[int], out: Rows, /
    ) -> None: ...
    def act_and_mul(self, gate_up: Rows, activation: Activation, out: Rows, /) -> None: ...
    def add(self, x: Rows, residual: Rows, /) -> None: ...
    def qk_squares(self, qkv: Rows, queries: int, keys: int, out: Rows, /) -> None: ...
    def norm_columns(
        self, x: Rows, first: int, weight: NDArray[Any], squares: Rows, column: int, count: int, eps: float
    ) -> None: ...
    def causal_conv(
        self, x: Rows, weights: NDArray[Any], bias: NDArray[Any] | None, silu: bool, state: State, out: Rows
    ) -> None: ...
    def gated_delta(self, qkv: Rows, gates: Rows, rule: DeltaRule, state: State, out: Rows, /) -> None: ...
    def selective_scan(self, xbc: Rows, steps: Rows, ssm: Ssm, state: State, out: Rows, /) -> None: ...
    def gate(self, x: Rows, gates: Rows, first: int, activation: str, /) -> None: ...
    def group_norm(self, x: Rows, weight: NDArray[Any], size: int, eps: float) -> None: ...
    def select(self, x: Rows, out: Rows, /) -> None: ...
    def all_reduce(self, group: Group, x: Rows, /) -> None: ...
    def gather(self, group: Group, x: Rows, widths: Sequence[int], out: Rows, /) -> None: ...
    def collective(self, x: Rows, body: Callable[[int], None], /) -> None: ...
    def run(
        self,
        tokens: NDArray[Any],
        positions: NDArray[Any],
        starts: NDArray[Any],
        tables: NDArray[Any],
        logit_rows: NDArray[Any],
        adapters: NDArray[Any],
        rotations: NDArray[Any],
        window_tables: NDArray[Any] | None,
        state_sources: NDArray[Any] | None,
        state_targets: NDArray[Any] | None,
        rope_positions: NDArray[Any] | None,
        horizons: NDArray[Any] | None,
        image_rows: NDArray[Any] | None,
        image_embeddings: NDArray[Any] | None,
        table_rows: NDArray[Any] | None,
    ) -> None: ...
    def profile(self, on: bool) -> dict[str, float]: ...

class LatentCache:
    def __init__(self, data: NDArray[Any], width: int) -> None: ...

class Rotation:
    def __init__(self, rope: NDArray[Any], first: int, interleaved: bool) -> None: ...

class LatentNorm:
    def __init__(self, weight: Sequence[float], bias: Sequence[float], eps: float, /) -> None: ...

class LatentProgram:
    def __init__(self, program: Program, /) -> None: ...
    def rotate_heads(self, x: Rows, heads: int, rotation: Rotation, /) -> None: ...
    def store_latent(
        self, x: Rows, first: int, norm: LatentNorm, rotation: Rotation, cache: LatentCache, /
    ) -> None: ...
    def store_rows(self, x: Rows, first: int, cache: LatentCache, ahead: bool, /) -> None: ...
    def load_rows(self, cache: LatentCache, first: int, out: Rows, /) -> None: ...
    def head_linear(self, x: Rows, matrix: Matrix, heads: int, out: Rows, /) -> None: ...
    def pick_positions(self, q: Rows, weights: Rows, cache: LatentCache, out: Rows, /) -> None: ...
    def attention(
        self, absorbed: Rows, q: Rows, heads: int, cache: LatentCache, scale: float, picks: Rows | None, out: Rows
    ) -> None: ...
