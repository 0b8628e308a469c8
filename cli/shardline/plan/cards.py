"""The GPUs that are known by name."""

import logging
import re
from dataclasses import dataclass

from shardline_core.errors import SetupError
from shardline_kernels.gpu import Gpu

log = logging.getLogger("shardline")

MIB = 1 << 20
DRIVER_BYTES = 768 * MIB  # what the driver keeps back, and a CUDA context


@dataclass(frozen=True)
class Card:
    """A GPU model's published figures."""

    name: str
    mebibytes: int  # as nvidia-smi shows. With ECC on GDDR memory, that is a sixteenth less than the label says
    gigabytes_per_second: float | None  # the maker's peak
    capability: tuple[int, int]

    @property
    def idle(self) -> Gpu:
        """Describes the card as a rank would find it, with nothing else running."""
        return Gpu(self.name, self.capability, self.mebibytes * MIB, max(self.mebibytes * MIB - DRIVER_BYTES, 0))


# A name that fits several means the first. One without PCIe is the SXM board.
CARDS = (
    Card("V100-32GB", 32768, 900, (7, 0)),
    Card("V100-16GB", 16384, 900, (7, 0)),
    Card("T4-16GB", 15360, 320, (7, 5)),
    Card("A10-24GB", 23028, 600, (8, 6)),
    Card("A10G-24GB", 23028, 600, (8, 6)),
    Card("A30-24GB", 24576, 933, (8, 0)),
    Card("A40-48GB", 46068, 696, (8, 6)),
    Card("A100-80GB", 81920, 2039, (8, 0)),
    Card("A100-80GB-PCIe", 81920, 1935, (8, 0)),
    Card("A100-40GB", 40960, 1555, (8, 0)),
    Card("L4-24GB", 23034, 300, (8, 9)),
    Card("L40-48GB", 46068, 864, (8, 9)),
    Card("L40S-48GB", 46068, 864, (8, 9)),
    Card("H100-80GB", 81559, 3350, (9, 0)),
    Card("H100-80GB-PCIe", 81559, 2000, (9, 0)),
    Card("H100-NVL-94GB", 95830, 3900, (9, 0)),
    Card("H200-141GB", 143771, 4800, (9, 0)),
    Card("B200-180GB", 183359, 8000, (10, 0)),
    Card("RTX-3090-24GB", 24576, 936, (8, 6)),
    Card("RTX-4090-24GB", 24564, 1008, (8, 9)),
    Card("RTX-5090-32GB", 32607, 1792, (12, 0)),
    Card("RTX-A6000-48GB", 49140, 768, (8, 6)),
    Card("RTX-6000-Ada-48GB", 49140, 960, (8, 9)),
)


def find_card(name: str, gibibytes: float | None = None) -> Card | None:
    """Finds a card by our name or nvidia-smi's, with or without its size. Among matches, the nearest in memory wins."""
    model, size, pcie = _parse_name(name)
    found = [card for card in CARDS if _parse_name(card.name)[0] == model and size in (None, _parse_name(card.name)[1])]
    found.sort(key=lambda card: _parse_name(card.name)[2] != pcie)
    if gibibytes:
        found.sort(key=lambda card: abs(card.mebibytes - gibibytes * 1024))
    elif others := [card.name for card in found if card.mebibytes != found[0].mebibytes]:
        log.warning("--gpu %s is taken to be the %s. There is also the %s", name, found[0].name, others[0])
    return found[0] if found else None


def describe_card(name: str | None, gibibytes: float | None, bandwidth: float | None, capability: str | None) -> Card:
    """Builds the card that the flags describe. Figures that are given replace those of the named card."""
    known = find_card(name, gibibytes) if name else None
    mebibytes = round(gibibytes * 1024) if gibibytes else known and known.mebibytes
    if not mebibytes:
        problem = f"--gpu {name} is not known" if name else "--gpu is needed"
        raise SetupError(
            f"{problem}. Use one of {', '.join(card.name for card in CARDS)}; or describe yours with --gpu-memory, "
            "--gpu-bandwidth and --gpu-capability."
        )
    version = known.capability if known else (8, 0)
    if capability is not None:
        if not (match := re.fullmatch(r"([0-9]{1,2})(?:\.([0-9]))?", capability.strip())) or int(match[1]) > 30:
            raise SetupError(f"--gpu-capability {capability} is not a compute capability, such as 8.6.")
        version = int(match[1]), int(match[2] or 0)
    elif not known:
        log.warning("The GPU is taken to have compute capability 8.0, as an A100 has. See --gpu-capability")
    bandwidth = bandwidth or (known.gigabytes_per_second if known else None)
    return Card(known.name if known else name or "GPU", mebibytes, bandwidth, version)


def _parse_name(name: str) -> tuple[str, str | None, bool]:
    """Returns a name's model, its size in GB, and whether it is a PCIe board."""
    text = re.sub(r"[^a-z0-9]+", " ", name.lower())
    size = re.search(r" ([0-9]{2,3}) ?(?:gi?b?\b|$)", text)
    rest = text.replace(size[0], " ") if size else text
    model = re.sub(r"nvidia|tesla|geforce|generation|rtx|pcie|sxm[0-9]?|hbm[0-9]e?| ", "", rest)
    return model, size[1] if size else None, "pcie" in text
