"""The table of flags in docs/serving.md is made from the settings. Run this file to rewrite it."""

import re
from pathlib import Path

import click

from shardline.main import serve

PAGE = Path(__file__).parents[2] / "docs/serving.md"


def row(option):
    names = ", ".join(f"`{name}`" for name in [*option.opts, *filter(None, [option.envvar])])
    default = option.show_default and (option.default if option.show_default is True else option.show_default)
    choices = f" One of {', '.join(option.type.choices)}." if isinstance(option.type, click.Choice) else ""
    return f"| {names} | {default or ''} | {option.help}{choices} |\n"


def current_page():
    rows = "".join(row(option) for option in serve.params if isinstance(option, click.Option))
    table = f"| Flag | Default | Meaning |\n|---|---|---|\n{rows}"
    return re.sub(r"(?s)(?<=<!-- flags -->\n).*(?=<!-- /flags -->)", table, PAGE.read_text())


def test_the_documented_flags_are_the_real_ones():
    assert "`--tensor-parallel-size`" in current_page()
    assert PAGE.read_text() == current_page()


if __name__ == "__main__":
    PAGE.write_text(current_page())
