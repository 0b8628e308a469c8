"""`shardline chat`: a conversation in the terminal."""

import contextlib
import re
import sys
from typing import Any

import click

from shardline.client import Client, ClientError
from shardline.commands.admin import url_flag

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
        """Runs the conversation, with each line of standard input as a turn."""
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


@click.command()
@click.argument("message", required=False)
@url_flag
@click.option("--api-key", envvar="SHARDLINE_API_KEY", help="The server's API key, if it has one.")
@click.option("--model", help="A model or an adapter.  [default: the first that generates]")
@click.option("--system", help="A system message.")
@click.option("--temperature", type=float, default=0.7, show_default=True, help="0 is greedy.")
@click.option("--max-tokens", type=int, help="The longest answer.")
@click.option("--seed", type=int, help="Makes the answers repeatable.")
def chat(message: str | None, url: str, api_key: str | None, system: str | None, **parameters: Any) -> None:
    """Chat with a running server, or print its answer to MESSAGE."""
    client = Client(url, api_key)
    if parameters["model"] is None:
        parameters["model"] = next(iter(client.chat_models()), None)
    conversation = Conversation(client, system, parameters)
    if message is None:
        conversation.run()
    else:
        conversation.say(message)
