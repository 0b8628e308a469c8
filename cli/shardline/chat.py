"""`shardline chat`: a conversation in the terminal."""

import contextlib
import re
import sys
from typing import Any

import click

from shardline.client import Client, ClientError

CONTROL_CHARACTERS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # a model's text must not drive the terminal


class Conversation:
    def __init__(self, client: Client, system: str | None, parameters: dict[str, Any]) -> None:
        self._client = client
        self._parameters = parameters
        self._opening = [{"role": "system", "content": system}] if system else []
        self._messages = self._opening

    def say(self, text: str) -> None:
        """Prints the answer as it comes. A turn that fails or is interrupted is forgotten."""
        asked, answer = [*self._messages, {"role": "user", "content": text}], ""
        try:
            for piece in self._client.chat(asked, **self._parameters):
                answer += piece
                click.echo(CONTROL_CHARACTERS.sub("", piece), nl=False)
        finally:
            if answer:
                click.echo()
        self._messages = [*asked, {"role": "assistant", "content": answer}]

    def run(self) -> None:
        """Each line of standard input is a turn."""
        if not sys.stdin.isatty():
            for line in filter(None, (line.lstrip("\ufeff").strip() for line in sys.stdin)):
                self.say(line)
            return
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401 (gives input() editing and history)
        click.echo("/new starts over, Ctrl-C stops an answer, and Ctrl-D leaves.", err=True)
        with contextlib.suppress(EOFError, KeyboardInterrupt):
            while True:
                self._turn(input("> ").strip())
        click.echo()

    def _turn(self, line: str) -> None:
        if line == "/new":
            self._messages = self._opening
        elif line:
            try:
                self.say(line)
            except KeyboardInterrupt:
                pass
            except ClientError as error:
                click.echo(f"error: {error}", err=True)
