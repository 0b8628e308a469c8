"""The `shardline` command."""

import contextlib
import gc
import os
import sys

import click

from shardline.batch.command import batch
from shardline.bench.command import bench
from shardline.client import ClientError
from shardline.commands.admin import admin
from shardline.commands.chat import chat
from shardline.commands.convert import convert
from shardline.commands.serve import serve
from shardline.commands.service import service
from shardline.eval.command import evaluate
from shardline.plan.command import plan
from shardline_core.errors import SetupError
from shardline_core.settings import GC_THRESHOLD
from shardline_router.logs import configure_logs, log_last_error

INTERRUPTED = 130


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120})
@click.version_option(package_name="shardline")
def shardline() -> None:
    """An LLM inference cluster."""


for command in (admin, batch, bench, chat, convert, evaluate, plan, serve, service):
    shardline.add_command(command)


def main() -> None:
    """Runs the command. An error that the user can fix prints one line and exits with a non-zero status."""
    gc.set_threshold(GC_THRESHOLD)
    configure_logs()
    for name in ("TRANSFORMERS_VERBOSITY", "HF_HUB_VERBOSITY"):
        os.environ.setdefault(name, "error")
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    code = _run()
    if "ray" in sys.modules or code == INTERRUPTED:  # exit handlers would wait on a lost Ray head, or on a download
        with contextlib.suppress(OSError):
            sys.stdout.flush()
        os._exit(code)
    sys.exit(code)


def _run() -> int:
    try:
        return shardline.main(prog_name="shardline", standalone_mode=False) or 0
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        return error.exit_code
    except click.ClickException as error:
        click.echo(f"error: {error.format_message()}", err=True)
        return error.exit_code
    except (SetupError, ClientError, OSError) as error:
        log_last_error(str(error))
        return 1
    except click.Abort:
        return INTERRUPTED
