"""Turns settings into a pinned model."""

from dataclasses import dataclass
from pathlib import Path

from shardline.settings import ModelSettings
from shardline_workers.errors import SetupError
from shardline_workers.spec import Weights
from shardline_workers.weights.schemes import parse_scheme
from shardline_workers.weights.source import CONFIG, TOKENIZER_FILES, Dummy, Source, locate, pin_weights

GENERATION_CONFIG = "generation_config.json"


@dataclass(frozen=True)
class Model:
    weights: Weights
    end_tokens: tuple[int, ...]
    tokenizer_folder: Path


def resolve_model(settings: ModelSettings, tokenizer: str | None = None) -> Model:
    """Downloads the small files. The ranks download the weights."""
    scheme = parse_scheme(settings.quantize)
    folder, repository = locate(settings.model, settings.revision, (CONFIG, GENERATION_CONFIG, *TOKENIZER_FILES))
    if settings.revision and not repository:
        raise SetupError(f"--revision {settings.revision} is for hub models, and {settings.model} is a folder.")
    config_path = folder / CONFIG
    if name := settings.model_config:
        config_path = Path(name) if Path(name).is_file() else locate(name, None, (CONFIG,))[0] / CONFIG
    if not config_path.exists():
        raise SetupError(
            f"{config_path.parent} has no {CONFIG}. Give a model's folder, or name one with --model-config."
        )

    from shardline_kernels.backends import BACKENDS  # these import torch, which a wrong name need not wait for
    from shardline_workers.models.config import read_config

    if settings.backend not in ("auto", *BACKENDS):
        raise SetupError(f"--backend {settings.backend} is not known. Use one of auto, {', '.join(BACKENDS)}.")
    config = read_config(config_path, folder / GENERATION_CONFIG, settings.hf_overrides)
    source = Dummy() if settings.load_format == "dummy" else pin_weights(folder, repository)
    weights = Weights(
        architecture=config.architecture,
        source=source,
        dtype=(config.dtype or _stored_dtype(source)) if settings.dtype == "auto" else settings.dtype,
        scheme=scheme,
        tp=settings.tp,
    )
    if tokenizer:
        folder, _ = locate(tokenizer, None, ("tokenizer_config.json", CONFIG, *TOKENIZER_FILES))
    return Model(weights, config.end_tokens, folder)


def _stored_dtype(source: Source) -> str:
    """For the rare config that does not say. It takes the weight files, so they are fetched here."""
    from shardline_workers.weights.checkpoint import SafetensorsCheckpoint

    if isinstance(source, Dummy):
        return "bfloat16"
    counts = SafetensorsCheckpoint(source.fetch(lambda *_: None)).dtypes
    return max(counts, key=counts.__getitem__, default="bfloat16")
