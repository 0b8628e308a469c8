"""The flags of `shardline batch`."""

from typing import Any

import click
from click.core import ParameterSource

from shardline.batch.settings import BatchSettings
from shardline.inputs.flags import flags_of
from shardline_core.settings import DEPLOYMENT_FIELDS, ServeSettings

_FOR_FLEETS = ("replicas", "prefill_replicas", "scale_down_seconds", "failover_seconds", "max_queue", "routing")
_LOCAL_FLAGS = (
    *(name for name in DEPLOYMENT_FIELDS if name not in (*_FOR_FLEETS, "step_timeout", "prefill_seconds", "seed")),
    *("calibration_cache", "calibration_cache_gb", "start_cache", "start_cache_gb"),
    *("strict_requests", "allowed_media_domains", "state_dir"),
)


@click.command()
@click.argument("source", metavar="IN.jsonl")
@click.argument("target", metavar="OUT.jsonl")
@flags_of(BatchSettings)
@flags_of(ServeSettings, only=_LOCAL_FLAGS)
def batch(source: str, target: str, **flags: Any) -> None:
    """Run the requests in IN.jsonl, which has OpenAI's batch lines, and write each result to OUT.jsonl as it ends.

    Either may be a path or an s3:// URI, and IN may be an http(s):// URL, or - for standard input. After a kill or a
    failure, run the same command again to finish the job.

    --model loads a model in this process, with the flags of `shardline serve`. --url uses a running server.
    """
    settings = BatchSettings(**{name: flags.pop(name) for name in BatchSettings.__struct_fields__})
    origin = click.get_current_context().get_parameter_source
    if not (settings.model or settings.url):
        raise click.UsageError("Give --model MODEL to run in this process, or --url URL to use a server.")
    for name in flags if settings.url else ():
        if origin(name) is ParameterSource.COMMANDLINE:
            raise click.UsageError(f"--{name.replace('_', '-')} has no effect with --url. Give it to the server.")
    from shardline.batch.run import run_batch

    # No stream is waiting, so a prefill chunk may take as long as it needs.
    local = None if settings.url else ServeSettings(model=str(settings.model), prefill_seconds=0, **flags)
    run_batch(source, target, settings, local)
