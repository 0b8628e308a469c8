"""Makes the settings of each of a server's models from those that they share and its own."""

from collections.abc import Mapping, Sequence
from typing import Any

import msgspec
from msgspec import inspect
from msgspec.structs import asdict, replace

from shardline_core.errors import SetupError, invalid, missing, quote, without_secrets
from shardline_core.settings import DEPLOYMENT_FIELDS, SYNONYMS, DeploymentSettings, ServeSettings
from shardline_core.storage.confinement import check_within
from shardline_core.storage.location import Location, parse_roots
from shardline_core.typos import Names

MAX_MODELS = 256
MAX_TEXT = 4096  # characters in a name, a source or any other setting of an added model
# These describe one checkpoint, so a model that is added later never takes them from the server's flags.
NOT_INHERITED = (
    *("task", "revision", "model_config", "hf_overrides", "mm_processor_kwargs", "load_format", "key_file"),
    *("tokenizer", "chat_template", "adapters", "served_model_name"),
)


def _spellings() -> dict[str, inspect.Field]:
    """Maps each name of a model's setting, with vLLM's names, to its field."""
    struct = inspect.type_info(DeploymentSettings)
    assert isinstance(struct, inspect.StructType)
    return {
        name.lstrip("-").replace("-", "_"): field
        for field in struct.fields
        if isinstance(field.type, inspect.Metadata)
        for name in (field.name, *(field.type.extra or {})["alias"].split())
    }


_FIELDS = _spellings()


def with_models(shared: ServeSettings, models: Sequence[Mapping[str, Any]]) -> ServeSettings:
    """Returns a server's settings, given each model's own valid ones. Raises SetupError if the models clash."""
    if len(models) > MAX_MODELS:
        raise SetupError(f"There are {len(models)} models, and a server holds at most {MAX_MODELS}.")
    for name in ("served_model_name", "adapters"):
        if len(models) > 1 and getattr(shared, name):
            raise SetupError(
                f"--{name.replace('_', '-')} belongs to one model, and there are {len(models)}. Name each model as "
                "NAME=SOURCE, or give it its own settings under `models:` in a --config file."
            )
    inherited = {name: getattr(shared, name) for name in DEPLOYMENT_FIELDS}
    deployments = tuple(DeploymentSettings(**inherited | dict(own)) for own in models)
    names = [name for each in deployments for name in each.model_names]
    if twice := next((name for name in names if names.count(name) > 1), None):
        raise SetupError(f"Two models are named {quote(twice)}. Give each its own name, as in NAME=SOURCE.")
    return replace(shared, model=deployments[0].model, models=deployments)


def added_model(server: ServeSettings, body: Mapping[str, Any]) -> ServeSettings:
    """Turns the body of POST /admin/models into settings like those in `server.deployments`, or raises ApiError.

    The body has `source`, and may have `name` and a model's settings, beside those two or within `settings`.
    """
    given = {key: value for key, value in body.items() if value is not None}
    source, name, nested = given.pop("source", None), given.pop("name", None), given.pop("settings", {})
    if source is None:
        raise missing("source")
    if not isinstance(nested, dict):
        raise invalid("settings", f"settings must be an object; got {quote(nested)}.")
    own: dict[str, Any] = {"model": _text("source", source)}
    for key, value in [*nested.items(), *given.items()]:
        field = _field(key)
        if field in own:
            raise invalid(field, f"{field} is given twice.")
        if value is not None:
            own[field] = _value(field, value)
    if name is not None:
        own["served_model_name"] = (_text("name", name), *own.get("served_model_name", ()))
    for field in ("kv_store", "kv_key_file"):
        if own.get(field, "off") != "off":
            _check_place(field, own[field], server)
    usual = asdict(DeploymentSettings())
    dropped = [*NOT_INHERITED, *(() if server.speculate in ("off", "ngram") else ("speculate",))]
    if "key_file" not in own:  # its stored KV is still encrypted if the server has a key
        own.setdefault("kv_key_file", server.kv_key_file or server.key_file)
    return replace(server, models=(), **{name: usual[name] for name in dropped} | own)


def _check_place(field: str, place: str, server: ServeSettings) -> None:
    try:
        check_within(Location.parse(place).base, parse_roots(server.admin_paths))
    except SetupError as error:
        raise invalid(field, f"{field} is not valid. {error}") from None


def _field(key: str) -> str:
    spelled = key.lower().replace("-", "_")
    if field := _FIELDS.get({"scheme": "quantize"}.get(spelled, spelled)):
        return field.name
    if spelled == "model":
        problem = "Give the new model's name as `name`, and where it comes from as `source`."
    elif spelled in ServeSettings.__struct_fields__:
        problem = "It is the whole server's, and is set when that starts."
    elif meant := Names([*_FIELDS, "name", "source"]).mistyped(key):
        problem = f"Did you mean {meant}?"
    else:
        problem = "The names are those of the flags of `shardline serve`."
    raise invalid(key[:80], f"{quote(key)} is not a setting of a model. {problem}", "unknown_parameter")


def _value(name: str, value: Any) -> Any:
    """Checks a setting's value, in any of the forms in which JSON would naturally hold it."""
    match name, value:
        case "replicas", int() if not isinstance(value, bool):
            value = str(value)
        case "served_model_name", str():
            value = [value]
        case "adapters", dict() if all(isinstance(source, str) for source in value.values()):
            value = ",".join(f"{adapter}={source}" for adapter, source in value.items()) or None
        case "adapters", list() if all(isinstance(pair, str) for pair in value):
            value = ",".join(value) or None
        case "task" | "dtype" | "kv_dtype", str():
            value = SYNONYMS.get(value.lower(), value.lower())
    try:
        checked = getattr(msgspec.convert({name: value}, DeploymentSettings), name)
    except msgspec.ValidationError as error:
        choices = getattr(getattr(_FIELDS[name].type, "type", None), "values", None)
        reason = f"it must be one of {', '.join(choices)}" if choices else str(error).partition(" - at ")[0]
        shown = without_secrets(value) if isinstance(value, str) else value
        raise invalid(name, f"{name} cannot be {quote(shown)}: {reason}.") from None
    for text in checked if isinstance(checked, tuple) else [checked] if isinstance(checked, str) else []:
        _text(name, text)
    return checked


def _text(name: str, value: object) -> str:
    if not (isinstance(value, str) and value.strip() and value.isprintable() and len(value) <= MAX_TEXT):
        raise invalid(name, f"{name} must be printable text of 1 to {MAX_TEXT} characters.")
    return value.strip()
