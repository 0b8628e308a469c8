"""Defines `shardline admin`, which has a subcommand for each admin route."""

import json
import os
from collections.abc import Callable
from functools import partial
from typing import Any

import click
import msgspec
from click.core import ParameterSource

from shardline.client import DEFAULT_URL, Client, ClientError, OperationError
from shardline.commands.convert import keygen
from shardline.inputs.flags import JsonObject, flags_of
from shardline.inputs.models import parse_model
from shardline_core.admin.record import Operation
from shardline_core.errors import without_secrets
from shardline_core.settings import SPECULATE_MODES, DeploymentSettings

Decorated = Callable[..., Any]

url_flag = click.option("--url", default=DEFAULT_URL, show_default=True, help="The server.")
admin_key_flag = click.option("--admin-key", envvar="SHARDLINE_ADMIN_KEY", help="Found by itself for a local server.")
model_flag = click.option("--model", help="Which model, by its name or an alias, if the server has several.")
key_file_flag = click.option("--key-file", help="A key from `keygen`: a file or a URI that the server can read.")
drain_seconds_flag = partial(
    click.option, "--drain-seconds", type=click.FloatRange(0, 86400), default=120.0, show_default=True
)
DRAIN_FLAGS = (
    drain_seconds_flag(help="How long a replica's running requests may take to end. Past that, the change rolls back."),
    click.option("--force", is_flag=True, help="Past --drain-seconds, end the requests instead."),
    click.option("--timeout-seconds", type=float, help="Cancel the operation if it runs longer than this."),
)
CHANGE_FLAGS = (
    *DRAIN_FLAGS,
    click.option(
        "--in-flight",
        type=click.Choice(["finish", "continue"], False),
        help="Whether open requests finish on the old weights, as by default, or continue under the new ones.",
    ),
)
ADAPTER_DRAIN_FLAGS = (
    drain_seconds_flag(help="How long to wait for the old adapter's requests. Past that, a later change frees it."),
    *DRAIN_FLAGS[1:],
)


@click.group()
@model_flag
@url_flag
@admin_key_flag
def admin(**_: object) -> None:
    """Inspect and change a running server. A change is for its first model, unless --model names another."""


admin.add_command(keygen)


def operation(*flags: Callable[[Decorated], Decorated]) -> Callable[[Decorated], click.Command]:
    """Turns a function that starts an operation into a subcommand, which also waits for it and prints the result."""

    def decorate(start: Decorated) -> click.Command:
        def command(url: str, admin_key: str | None, as_json: bool, wait: bool, **parameters: Any) -> None:
            client = _client()
            _follow(client, start(client, **parameters | {"model": _flag("model")}), as_json, wait)

        json_flag = click.option("--json", "as_json", is_flag=True, help="Print the operation as JSON.")
        wait_flag = click.option("--wait/--no-wait", default=True, help="--no-wait prints its id and returns.")
        for flag in reversed((*flags, model_flag, json_flag, wait_flag, url_flag, admin_key_flag)):
            command = flag(command)
        return admin.command(start.__name__.replace("_", "-"), help=start.__doc__)(command)

    return decorate


@admin.command()
@model_flag
@url_flag
@admin_key_flag
def status(**_: object) -> None:
    """Print a model's replicas and their ranks as JSON, with every model's under `models`."""
    _print_json(_client().status(_flag("model")))


@admin.command()
@click.option("--json", "as_json", is_flag=True, help="Print all that `status` has on each.")
@model_flag
@url_flag
@admin_key_flag
def models(as_json: bool, **_: object) -> None:
    """List the models, with those that are asleep or wait for a request."""
    described = _client().status(only := _flag("model"))
    listed = [each for each in described["models"] if only is None or each["name"] == described["model"]]
    if as_json:
        _print_json(listed)
        return
    rows = [["NAME", "TASK", "STATUS", "REPLICAS", "TP", "WEIGHTS", "REQUESTS", "SOURCE"], *map(_model_row, listed)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        click.echo("  ".join(map(str.ljust, row, widths)).rstrip())


@admin.command()
@click.argument("operation_id", metavar="[ID]", required=False)
@click.option("--json", "as_json", is_flag=True, help="Print the list as JSON.")
@model_flag
@url_flag
@admin_key_flag
def operations(operation_id: str | None, as_json: bool, **_: object) -> None:
    """List who changed what, or print one operation as JSON."""
    client, model = _client(), _flag("model")
    if operation_id or as_json:
        _print_json(client.operation(operation_id) if operation_id else client.operations(model))
        return
    several = len({each.model for each in client.operations()}) > 1 or len(client.status().get("models", ())) > 1
    for each in client.operations(model):
        what = {name: v for name, v in each.parameters.items() if name not in ("model", "drain_seconds", "force")}
        kind = f"{each.model}  {each.kind}" if several else each.kind
        who = "@".join(filter(None, [each.user, each.address]))
        click.echo(f"{each.created}  {each.id}  {each.state:7}  {who}  {kind} {json.dumps(what) if what else ''}")


@admin.command()
@click.argument("operation_id", metavar="[ID]", required=False)
@click.option("--json", "as_json", is_flag=True, help="Print the operation as JSON.")
@click.option("--wait/--no-wait", default=True, help="--no-wait returns while it rolls back.")
@model_flag
@url_flag
@admin_key_flag
def cancel(operation_id: str | None, as_json: bool, wait: bool, **_: object) -> None:
    """Cancel the operation ID, or the one that is running, and roll it back."""
    client = _client()
    if operation_id is None:
        if not (running := [each for each in client.operations(_flag("model")) if each.state == "running"]):
            raise ClientError("No operation is running or queued.")
        if len(names := dict.fromkeys(each.model for each in running)) > 1:
            raise ClientError(f"Operations are running for {', '.join(names)}. Give an ID, or --model.")
        operation_id = running[0].id
    ended = client.cancel(operation_id, wait=wait)
    if as_json:
        _print_json(ended)
    else:
        click.echo(f"{ended.id} ({ended.kind}) is {'rolling back' if ended.state == 'running' else 'cancelled'}.")


@operation(click.argument("words", metavar="[NAME] SOURCE", nargs=-1), flags_of(DeploymentSettings), DRAIN_FLAGS[2])
def add_model(client: Client, words: tuple[str, ...], model: str | None, **flags: Any) -> Operation:
    """Serve another model beside the others: a hub id, a folder, a file or a URI. NAME=SOURCE works too.

    A flag that is left out is taken from the server's own, unless it describes a checkpoint, as --revision does.
    """
    own = parse_model(words[-1]) if words else {}
    names = {*words[:-1], *own.get("served_model_name", ()), *filter(None, [model])}
    if not own or len(names) > 1:
        raise click.UsageError("Give one source, and at most one name: add-model NAME SOURCE.")
    typed = click.get_current_context().get_parameter_source
    settings = {name: value for name, value in flags.items() if typed(name) is ParameterSource.COMMANDLINE}
    for name in settings.keys() & {"tokenizer", "model_config", "key_file", "chat_template", "calibrate", "speculate"}:
        if settings[name] not in SPECULATE_MODES:  # which have --calibrate's auto and off
            settings[name] = _absolute(client, settings[name])
    if adapters := settings.get("adapters"):
        pairs = (pair.partition("=") for pair in adapters.split(","))
        settings["adapters"] = ",".join(f"{name}{sign}{_absolute(client, source)}" for name, sign, source in pairs)
    [name] = names or settings.get("served_model_name", ())[:1] or [without_secrets(own["model"])]
    return client.add_model(name, _absolute(client, own["model"]) or own["model"], **settings, wait=False)


@operation(click.argument("name", required=False), *DRAIN_FLAGS)
def remove_model(client: Client, name: str | None, model: str | None, **parameters: Any) -> Operation:
    """Stop serving the model NAME and its adapters. Its open requests run to their end."""
    if len(names := set(filter(None, [name, model]))) != 1:
        raise click.UsageError("Name one model: remove-model NAME.")
    return client.remove_model(names.pop(), **parameters, wait=False)


@operation(
    click.argument("source"),
    key_file_flag,
    click.option("--revision", help="A branch, tag or commit of a hub model."),
    click.option("--tokenizer", help="Where the tokenizer is, if not with the weights."),
    click.option("--model-config", help="Where the config is, if not with the weights."),
    click.option("--hf-overrides", type=JsonObject(), help="JSON that replaces values of the config."),
    click.option("--load-format", help="auto, safetensors, tensorizer or dummy."),
    click.option("--readers", type=int, help="Reads that a rank runs at once."),
    *CHANGE_FLAGS,
)
def load(client: Client, source: str, **parameters: Any) -> Operation:
    """Serve other weights, or another model: a hub id, a folder, a file or a URI."""
    parameters |= {name: _absolute(client, parameters[name]) for name in ("tokenizer", "model_config", "key_file")}
    return client.load(_absolute(client, source) or source, **parameters, wait=False)


@operation(
    click.argument("scheme"),
    click.option("--calibrate", help="Fit four-bit weights to text: auto, or a text or JSONL file of the server's."),
    *CHANGE_FLAGS,
)
def quantize(client: Client, scheme: str, calibrate: str | None, **parameters: Any) -> Operation:
    """Quantize the source's weights anew: none, int8, int4-32, int4-64, int4-128, fp8 or auto."""
    text = calibrate if calibrate in ("auto", "off") else _absolute(client, calibrate)
    return client.quantize(scheme, calibrate=text, **parameters, wait=False)


@operation(
    click.argument("tp", type=int, required=False),
    click.option("--pp", type=int, help="Pipeline stages in each replica."),
    *CHANGE_FLAGS,
)
def reshard(client: Client, tp: int | None, **parameters: Any) -> Operation:
    """Change each replica's TP size, its pipeline stages, or both."""
    return client.reshard(tp, **parameters, wait=False)


@operation(
    click.argument("replicas"),
    drain_seconds_flag(
        help="How long a replica may take to find a place, or to drain. Past that, its requests move to the others."
    ),
)
def scale(client: Client, replicas: str, **parameters: Any) -> Operation:
    """Set the number of replicas, or a range MIN:MAX for autoscaling. 0:MAX starts the model on demand."""
    return client.scale(replicas, **parameters, wait=False)


@operation(*CHANGE_FLAGS)
def rollback(client: Client, **parameters: Any) -> Operation:
    """Go back to the state before the last load, quantize, reshard or rollback.

    With --force, the operations that are ahead of it are cancelled if they have not ended in 10 s.
    """
    return client.rollback(**parameters, wait=False)


@operation(
    click.argument("target"),
    click.option("--format", type=click.Choice(["safetensors", "tensorizer"], False), default="safetensors"),
    key_file_flag,
    click.option("--overwrite", is_flag=True, help="Replace an earlier save."),
)
def save(client: Client, target: str, key_file: str | None, **parameters: Any) -> Operation:
    """Write the weights as they are held, with config and tokenizer, to a folder or to s3://."""
    target = os.path.abspath(target) if client.is_local and "://" not in target else target  # noqa: PTH100 (no links)
    return client.save(target, key_file=_absolute(client, key_file), **parameters, wait=False)


@operation(
    click.argument("name"),
    click.argument("source"),
    key_file_flag,
    click.option("--revision", help="A branch, tag or commit on the hub."),
    *ADAPTER_DRAIN_FLAGS,
)
def add_adapter(client: Client, name: str, source: str, key_file: str | None, **parameters: Any) -> Operation:
    """Serve a PEFT adapter as the model NAME, in place of any of that name: a hub id, a folder or a URI."""
    source, key_file = _absolute(client, source) or source, _absolute(client, key_file)
    return client.add_adapter(name, source, key_file=key_file, **parameters, wait=False)


admin.add_command(add_adapter, "adapters")  # as the route is named


@operation(click.argument("name"), *ADAPTER_DRAIN_FLAGS)
def remove_adapter(client: Client, name: str, **parameters: Any) -> Operation:
    """Stop serving an adapter. Its open requests run to their end."""
    return client.remove_adapter(name, **parameters, wait=False)


@operation(*DRAIN_FLAGS)
def sleep(client: Client, **parameters: Any) -> Operation:
    """Stop serving, and free the devices' memory."""
    return client.sleep(**parameters, wait=False)


@operation()
def wake(client: Client, model: str | None) -> Operation:
    """Serve again after `sleep`."""
    return client.wake(model=model, wait=False)


@operation()
def pause(client: Client, model: str | None) -> Operation:
    """Stop generating. Open requests are kept, and new ones wait."""
    return client.pause(model=model, wait=False)


@operation()
def resume(client: Client, model: str | None) -> Operation:
    """Go on generating after `pause`."""
    return client.resume(model=model, wait=False)


@operation()
def flush_cache(client: Client, model: str | None) -> Operation:
    """Forget every cached prefix."""
    return client.flush_cache(model=model, wait=False)


@operation(click.argument("method"))
def rpc(client: Client, method: str, model: str | None) -> Operation:
    """Call checksum or memory on every rank."""
    return client.rpc(method, model=model, wait=False)


def _flag(name: str) -> Any:
    """Returns --url, --admin-key or --model, which may come before or after the subcommand."""
    context = click.get_current_context()
    typed_here = context.get_parameter_source(name) is ParameterSource.COMMANDLINE
    return (context if typed_here else context.parent or context).params[name]


def _client() -> Client:
    return Client(_flag("url"), admin_key=_flag("admin_key"))


def _model_row(model: dict[str, Any]) -> list[str]:
    ready, least, most = (
        sum(each["state"] == "ready" and each.get("role") != "prefill" for each in model["replicas"]),
        model["min_replicas"],
        model["max_replicas"],
    )
    replicas = f"{ready} of {least}" + f":{most}" * (least < most)
    sizes = ((each["tp"], each.get("pp", 1)) for each in model["replicas"])
    tp = next((f"{tp}" + f", PP {pp}" * (pp > 1) for tp, pp in sizes), "-")
    weights = model["dtype"] if model["quantize"] == "none" else model["quantize"]
    return [
        model["name"],
        model["task"],
        model["status"],
        replicas,
        tp,
        weights,
        str(model["open_requests"]),
        model["source"],
    ]


def _absolute(client: Client, name: str | None) -> str | None:
    """Makes a local path absolute for a server on this machine, whose current folder may differ."""
    if name and client.is_local and "://" not in name and (name.startswith(".") or os.path.exists(name.split("%")[0])):  # noqa: PTH110
        return os.path.abspath(name)  # noqa: PTH100
    return name


def _follow(client: Client, started: Operation, as_json: bool, wait: bool) -> None:
    from shardline.commands.progress import Bars

    if not wait:
        click.echo(json.dumps(msgspec.to_builtins(started), indent=2) if as_json else started.id)
        return
    try:
        with Bars() as bars:
            ended = client.wait(started.id, bars.show_operation)
    except KeyboardInterrupt:
        click.echo(f"It goes on in the server. To stop it, run `shardline admin cancel {started.id}`.", err=True)
        raise
    except OperationError as error:
        if as_json:
            _print_json(error.operation)
        raise
    if as_json:
        _print_json(ended)
    elif ended.kind == "rpc":
        _print_json(ended.results)
    else:
        click.echo(_summarize(ended))


def _summarize(ended: Operation) -> str:
    if ended.kind in ("models", "remove-model"):
        return f"{'Added' if ended.kind == 'models' else 'Removed'} {ended.model} in {ended.seconds:.1f} s."
    summary, line = ended.summary, f"{ended.kind} is done in {ended.seconds:.1f} s."
    if "target" in summary:
        line += (
            f" Wrote {summary['bytes'] / 1e6:,.0f} MB to {summary['target']} at {summary['gb_per_second']:.2f} GB/s."
        )
    if "read_bytes" in summary:
        line += (
            f" Read {summary['read_bytes'] / 1e6:,.0f} MB at {summary['gb_per_second']:.2f} GB/s;"
            f" a rank's peak memory was {summary['peak_memory_bytes'] / 1e6:,.0f} MB."
        )
    if "undone" in summary:
        line += (
            f" {summary['undone']} did not take effect, so the version is still {ended.version}."
            " Roll back again for the one before."
        )
    if "replicas" in summary:
        line += f" There are {summary['replicas']} replica(s)."
    if ended.version != ended.previous_version:
        line += f" The version is {ended.version}, from {ended.previous_version}."
    return line


def _print_json(value: object) -> None:
    click.echo(json.dumps(msgspec.to_builtins(value), indent=2))
