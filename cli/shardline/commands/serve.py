"""The flags of `shardline serve`, which takes a vLLM command line too."""

import logging
import os
from pathlib import Path
from typing import Any

import click

from shardline.inputs.arguments import rewrite
from shardline.inputs.config import config_flag, listed_models
from shardline.inputs.flags import TaskFlags, flags_of
from shardline.inputs.models import place_models
from shardline.inputs.vllm_flags import vllm_flags
from shardline_core.settings import ServeSettings
from shardline_router.logs import configure_logs

log = logging.getLogger(__name__)


class ServeCommand(click.Command):
    """Reads vLLM's spellings, and reports every flag that cannot be served in one error."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        problems = vllm_flags(ctx).problems
        try:
            rest = super().parse_args(ctx, rewrite(args, ctx))
        except click.UsageError as error:
            problems.append(error.format_message())
        if problems:
            raise click.UsageError("\n       ".join(dict.fromkeys(problems)), ctx)
        ctx.params = place_models(ctx.params, listed_models(ctx))
        return rest


@click.command(cls=ServeCommand)
@click.argument("model", nargs=-1)
@config_flag
@click.option(
    "--download-dir",
    type=click.Path(file_okay=False, path_type=Path),
    show_default="HF_HUB_CACHE",
    help="The folder in which this machine caches hub models.",
)
@flags_of(ServeSettings)
@flags_of(TaskFlags)
def serve(download_dir: Path | None, **flags: Any) -> None:
    """Serve MODEL, a hub id, a folder, a file or a URI, through OpenAI's and Anthropic's APIs.

    Several models share one address, and each may be named, as in NAME=SOURCE. The flags apply to all of them; in a
    --config file, `models:` gives each its own.
    """
    if download_dir:  # huggingface_hub reads this as it is imported
        os.environ["HF_HUB_CACHE"] = str(download_dir.expanduser().absolute())
    from shardline.commands.run_server import run_server

    settings = ServeSettings(**flags)
    configure_logs(settings.log_format, settings.log_requests)
    for notice in vllm_flags(click.get_current_context()).notices:
        log.info("%s", notice)
    run_server(settings)
