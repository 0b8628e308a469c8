"""Turns `serve`'s MODEL arguments, or a config file's `models:`, into the settings of each model."""

import os
from collections.abc import Sequence
from typing import Any

from shardline.inputs.flags import with_task
from shardline_core.deployments import with_models
from shardline_core.errors import SetupError, quote, without_secrets
from shardline_core.settings import DEFAULT_MODEL, ServeSettings


def parse_model(word: str) -> dict[str, Any]:
    """Reads SOURCE or NAME=SOURCE. A URI or a path that has an equals sign, such as runs/lr=0.1, is all source."""
    name, equals, source = word.partition("=")
    if not equals or "://" in name or name.startswith(("/", ".", "~")) or os.path.lexists(word):
        return {"model": word}
    if not (name.strip() and source.strip() and name.isprintable()):
        raise SetupError(f"{quote(without_secrets(word))} is not a model. Write SOURCE, or NAME=SOURCE.")
    return {"model": source.strip(), "served_model_name": (name.strip(),)}


def place_models(flags: dict[str, Any], listed: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """Returns the fields of ServeSettings, given the flags and a config file's models, which any MODEL replaces."""
    flags = with_task(flags)
    models = [parse_model(word) for word in flags.pop("model")]
    if len(models) == 1 or not (models or listed):
        own = models[0] if models else {"model": DEFAULT_MODEL}
        return flags | own | {"served_model_name": (*own.get("served_model_name", ()), *flags["served_model_name"])}
    shared = ServeSettings(**{name: flags[name] for name in flags.keys() & ServeSettings.__struct_fields__})
    settings = with_models(shared, models or [with_task(own) for own in listed])
    return flags | {"model": settings.model, "models": settings.models}
