"""The flags of `shardline eval`."""

from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from shardline.eval.settings import EvalSettings, Method
from shardline.inputs.flags import flags_of


@click.command("eval")
@click.argument("files", metavar="FILE...", nargs=-1, required=True, type=click.Path(path_type=Path))
@flags_of(EvalSettings)
@flags_of(Method)
def evaluate(files: tuple[Path, ...], **flags: Any) -> None:
    """Measure the accuracy of the model at --url.

    A FILE that ends in .csv, .tsv, .jsonl or .json holds multiple-choice questions, as does a folder of them. Any
    other FILE is a text, whose perplexity is measured.
    """
    from shardline.eval.run import run_eval

    source = click.get_current_context().get_parameter_source
    method = {name: flags.pop(name) for name in Method.__struct_fields__}
    typed = [name for name in method if source(name) is not ParameterSource.DEFAULT]
    run_eval(files, EvalSettings(**flags), Method(**method), typed)
