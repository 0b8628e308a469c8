"""The tables of flags in docs/serving.md are made from the settings. Run this file to rewrite them."""

import re
from pathlib import Path

import click

from shardline.inputs.config import MODEL_FLAGS
from shardline.main import serve

PAGE = Path(__file__).parents[2] / "docs/serving.md"


def row(option):
    names = ", ".join(f"`{name}`" for name in [*option.opts, *filter(None, [option.envvar])])
    default = option.show_default and (option.default if option.show_default is True else option.show_default)
    choices = f" One of {', '.join(option.type.choices)}." if isinstance(option.type, click.Choice) else ""
    return f"| {names} | {default or ''} | {option.help}{choices} |\n"


def current_page():
    rows = {"Each model may have its own value of these:": "", "These are the whole server's:": ""}
    for option in serve.params:
        if isinstance(option, click.Option):
            rows[list(rows)[option.name not in MODEL_FLAGS]] += row(option)
    table = "".join(f"\n{title}\n\n| Flag | Default | Meaning |\n|---|---|---|\n{each}" for title, each in rows.items())
    return re.sub(r"(?s)(?<=<!-- flags -->\n).*(?=<!-- /flags -->)", table, PAGE.read_text())


def test_the_documented_flags_are_the_real_ones():
    assert "`--tensor-parallel-size`" in current_page()
    assert PAGE.read_text() == current_page()


if __name__ == "__main__":
    PAGE.write_text(current_page())
