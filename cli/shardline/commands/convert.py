"""`shardline convert` and `shardline admin keygen`. What they run is imported only when they do."""

import time
from pathlib import Path
from typing import Any

import click

from shardline.inputs.flags import flags_of
from shardline_core.settings import ModelSettings, ServeSettings

# The flags of `serve` that decide what is loaded.
MODEL_FLAGS = ("revision", "model_config", "hf_overrides", "load_format", "readers", "dtype", "quantize")


@click.command()
@click.argument("source")
@click.argument("target")
@click.option("--tp", "--tensor-parallel-size", "tp", type=click.IntRange(1, 4096), default=1, help="Shards to write.")
@click.option("--format", type=click.Choice(["safetensors", "tensorizer"]), default="safetensors", show_default=True)
@click.option("--key-file", help="Encrypt the save with this key: a file or a URI.")
@click.option("--source-key-file", help="The key of an encrypted SOURCE, if it is not that of --key-file.")
@click.option("--overwrite", is_flag=True, help="Write to a TARGET that is not empty, and replace a save there.")
@click.option("--tokenizer", help="A folder, hub id or URI with the tokenizer and chat template.")
@click.option("--allow-pickle", is_flag=True, help="Read .bin weights, through torch's weights-only reader.")
@click.option("--keep-mtp", is_flag=True, help="Keep the head for multi-token prediction, which --speculate mtp needs.")
@flags_of(ModelSettings, only=MODEL_FLAGS)
@flags_of(ServeSettings, only=("calibrate", "calibration_cache", "calibration_cache_gb"))
def convert(
    source: str,
    target: str,
    format: Any,
    key_file: str | None,
    source_key_file: str | None,
    overwrite: bool,
    tokenizer: str | None,
    allow_pickle: bool,
    keep_mtp: bool,
    calibrate: str,
    calibration_cache: str | None,
    calibration_cache_gb: float,
    **flags: Any,
) -> None:
    """Write SOURCE, any model that `serve` takes or a LoRA adapter, at TARGET, a folder or an s3:// URI."""
    from shardline.commands.progress import Bars
    from shardline_cluster.model.calibration_text import read_calibration_text
    from shardline_cluster.model.conversion import convert_adapter, convert_model, resolve_source
    from shardline_workers.checkpoints.calibration.cache import CalibrationCache
    from shardline_workers.lora.files import is_adapter

    settings = ModelSettings(model=source, key_file=source_key_file, speculate="mtp" if keep_mtp else "off", **flags)
    adapter = is_adapter(source, settings.revision)
    model = None if adapter else resolve_source(settings, tokenizer, key_file, allow_pickle)
    began = time.monotonic()
    if model:
        text = read_calibration_text(calibrate, model)
        calibration = (text, CalibrationCache(calibration_cache, calibration_cache_gb)) if text else None
        with Bars() as bars:
            saved, scheme = convert_model(model, target, format, key_file, overwrite, bars.show_stage, calibration)
        what = f"{scheme}, TP {model.weights.tp}"
    elif calibrate != "off":
        raise click.UsageError("An adapter is not quantized, so it cannot be calibrated. Leave --calibrate out.")
    else:
        saved, what = convert_adapter(settings, target, format, key_file, overwrite), "an adapter"
    seconds = time.monotonic() - began
    kind = f"{saved.format}, {what}{', encrypted' * saved.encrypted}"
    click.echo(
        f"Saved {saved.bytes / 1e6:,.1f} MB to {saved.target} ({kind}) "
        f"in {seconds:.1f} s, {saved.bytes / seconds / 1e9:.2f} GB/s"
    )


@click.command()
@click.argument("file", required=False)
def keygen(file: str | None) -> None:
    """Make a key for encrypted saves, in a new FILE that only you can read. With no FILE, print it."""
    from shardline_core.storage.keys import new_key_text, write_new_key
    from shardline_core.storage.location import Location

    if file is None:
        click.echo(new_key_text(), nl=False)
    elif (location := Location.parse(file)).is_local:
        write_new_key(Path(location.base))
        click.echo(f"Wrote a new key to {file}. Keep a copy: a save cannot be read without its key.")
    else:
        raise click.UsageError("A key is written only to a local file, whose mode keeps it private. Upload that file.")
