"""The shapes of traffic that are measured."""

from collections.abc import Sequence
from itertools import product

from msgspec import Struct, structs


class Workload(Struct, frozen=True):
    """Describes one shape of traffic: its load, and its prompt and output lengths."""

    users: int | None  # requests in flight at once; None when they arrive at `rate`
    input_len: int | None  # each prompt's own tokens, after the shared ones; None when prompts come from a file
    output_len: int
    shared_len: int = 0
    rate: float | None = None  # requests a second
    name: str = ""

    @property
    def prompt_len(self) -> int:
        return self.shared_len + (self.input_len or 0)

    @property
    def lengths(self) -> str:
        prompt = f"({self.shared_len}+{self.input_len})" if self.shared_len else self.input_len or "file"
        return f"{prompt}/{self.output_len}"

    @property
    def title(self) -> str:
        """The workload's name in reports, such as "shared 16x(1024+32)/32"."""
        load = f"{self.rate:g}/s " if self.rate else f"{self.users}x"
        return f"{self.name} {load}{self.lengths}".lstrip()

    def shortened(self) -> "Workload":
        """Returns a short version for warmup."""
        input_len, output_len = min(self.prompt_len or 32, 32), min(self.output_len, 4)
        return structs.replace(self, input_len=input_len, output_len=output_len, shared_len=0)


WORKLOADS = {
    workload.name: workload
    for workload in (
        Workload(1, 128, 128, name="single"),
        Workload(1, 1024, 2, name="prefill"),
        Workload(1, 4096, 32, name="deep"),
        Workload(16, 128, 64, name="batch"),
        Workload(16, 32, 32, shared_len=1024, name="shared"),
    )
}

SWEEPS = {
    "prefill": tuple(Workload(1, length, 1) for length in (1024, 2048, 4096)),
    "decode": (Workload(1, 16, 256),),
    "depth": tuple(Workload(1, depth, 32) for depth in (128, 512, 1024, 2048, 4096)),
}


def combine(
    users: Sequence[int],
    rates: Sequence[float],
    input_lens: Sequence[int | None],
    output_lens: Sequence[int],
    shared_lens: Sequence[int],
) -> list[Workload]:
    """Returns every combination. The load varies fastest, so that a sweep's rows are adjacent."""
    loads = [*((count, None) for count in users), *((None, rate) for rate in rates)]
    return [
        Workload(count, input_len, output_len, shared_len, rate)
        for shared_len, input_len, output_len, (count, rate) in product(shared_lens, input_lens, output_lens, loads)
    ]
