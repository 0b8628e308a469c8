"""Declares the bodies of the admin routes: each parameter's type, range and default."""

import secrets
from typing import Annotated, Any, ClassVar, Literal

from msgspec import Meta, Struct, field

from shardline_core.body import Shape
from shardline_core.errors import invalid

DRAIN_SECONDS = 120.0

Name = Annotated[str, Meta(min_length=1, max_length=4096, pattern=r"\A[^\x00-\x1f\x7f]*\Z")]


class Command(Shape, frozen=True, kw_only=True):
    """Serves as the base of the admin commands.

    Open requests get `drain_seconds` to end, and `force` then cuts them off. An operation that has run for
    `timeout_seconds` is cancelled. With `in_flight` set to continue, open requests go on under the new weights.
    """

    route: ClassVar[str]
    changes_weights: ClassVar[bool] = False

    model: Name | None = None  # the name or an alias of the model that it is for; the first model by default
    drain_seconds: Annotated[float, Meta(ge=0, le=86400)] = DRAIN_SECONDS
    force: bool = False
    timeout_seconds: Annotated[float, Meta(gt=0, le=86400)] | None = None
    in_flight: Literal["finish", "continue"] | None = None  # finish by default

    @classmethod
    def check_fields(cls, fields: dict[str, Any]) -> None:
        if fields.get("in_flight") == "continue" and not cls.changes_weights:
            raise invalid(
                "in_flight", f"in_flight can be continue only in a change of the weights, not in {cls.route}."
            )


class LoadModel(Command, frozen=True, kw_only=True):
    """Loads other weights while serving."""

    route = "load"
    changes_weights = True

    source: Name
    key_file: Name | None = None
    revision: Name | None = None
    tokenizer: Name | None = None
    model_config: Name | None = None
    hf_overrides: dict[str, Any] = field(default_factory=dict)
    load_format: Literal["auto", "safetensors", "tensorizer", "gguf", "dummy"] = "auto"
    readers: Annotated[int, Meta(ge=1, le=64)] | None = None


class UpdateWeights(Command, frozen=True, kw_only=True):
    """Serves a trainer's tensors. Its route takes these fields in the query, since the body holds the tensors."""

    route = "weights"
    changes_weights = True

    memory: Annotated[str, Meta(max_length=64)] | None = None  # the handle of a MemoryFile, in place of a body


class Quantize(Command, frozen=True, kw_only=True):
    """Quantizes the served weights."""

    route = "quantize"
    changes_weights = True

    scheme: Annotated[str, Meta(max_length=32)]
    calibrate: Name | None = None  # auto, or a text or JSONL file


class Reshard(Command, frozen=True, kw_only=True):
    """Changes the tensor-parallel size, the number of pipeline stages, or both."""

    route = "reshard"
    changes_weights = True

    tp: Annotated[int, Meta(ge=1, le=4096)] | None = None
    pp: Annotated[int, Meta(ge=1, le=4096)] | None = None

    @classmethod
    def check_fields(cls, fields: dict[str, Any]) -> None:
        super().check_fields(fields)
        if fields.get("tp") is None and fields.get("pp") is None:
            raise invalid("tp", "A reshard needs tp, pp or both.")


class Scale(Command, frozen=True, kw_only=True):
    """Sets the number of replicas, or the range to autoscale in."""

    route = "scale"

    replicas: int | Annotated[str, Meta(max_length=32)]  # a range turns autoscaling on, and a number turns it off


class Autoscale(Command, frozen=True, kw_only=True):
    """Sets the number of replicas for the autoscaler, and has no route. The last three fields are its reasons."""

    route = "autoscale"

    replicas: int
    queue_seconds: float
    kv_use: float
    refusals: int


class TakeOver(Command, frozen=True, kw_only=True):
    """Waits for the earlier operations to end. It has no route: a router that replaces another queues it."""

    route = "resume"


class Rollback(Command, frozen=True, kw_only=True):
    """Returns to the previous weights. With `force`, it soon cancels what is ahead of it, apart from a save."""

    route = "rollback"
    changes_weights = True


class Save(Command, frozen=True, kw_only=True):
    """Saves the served weights."""

    route = "save"

    target: Name
    format: Literal["safetensors", "tensorizer"] = "safetensors"
    key_file: Name | None = None
    overwrite: bool = False


class AddAdapter(Command, frozen=True, kw_only=True):
    """Adds a LoRA adapter, and replaces any of that name."""

    route = "adapters"

    name: Name
    source: Name
    revision: Name | None = None
    key_file: Name | None = None


class RemoveAdapter(Command, frozen=True, kw_only=True):
    """Removes a LoRA adapter. Its route is DELETE /admin/adapters/NAME."""

    route = "remove-adapter"

    name: Name


class AddModel(Command, frozen=True, kw_only=True):
    """Adds a model beside those that serve. In its route's body, the settings stand beside `name` and `source`."""

    route = "models"

    name: Name
    source: Name
    settings: dict[str, Any] = field(default_factory=dict)  # its own, by their names in a config file


class RemoveModel(Command, frozen=True, kw_only=True):
    """Removes a model once its open requests have ended. Its route is DELETE /admin/models/NAME."""

    route = "remove-model"

    name: Name


class Sleep(Command, frozen=True, kw_only=True):
    """Frees the replicas' memory until the next wake."""

    route = "sleep"


class Wake(Command, frozen=True, kw_only=True):
    """Resumes serving after a sleep."""

    route = "wake"


class Pause(Command, frozen=True, kw_only=True):
    """Stops generating until the next resume. Open requests are kept, and new ones wait."""

    route = "pause"


class Resume(Command, frozen=True, kw_only=True):
    """Goes on generating after a pause."""

    route = "resume"


class FlushCache(Command, frozen=True, kw_only=True):
    """Empties every replica's prefix cache."""

    route = "flush-cache"


class Rpc(Command, frozen=True, kw_only=True):
    """Calls a registered method on every rank."""

    route = "rpc"

    method: Annotated[str, Meta(max_length=256)]
    args: dict[str, Any] | list[Any] = field(default_factory=dict)


class Submission(Struct, frozen=True):
    """Carries a command from a router to the controller, with who gave it."""

    command: Command
    user: str | None
    address: str | None = None
    request_id: str = ""
    id: str = field(default_factory=lambda: f"op-{secrets.token_hex(8)}")  # of its operation

    @property
    def tag(self) -> dict[str, str]:
        """Gives the `extra` of its log lines."""
        return {"request_id": self.request_id}


COMMANDS = (
    LoadModel,
    Quantize,
    Reshard,
    Scale,
    Rollback,
    Save,
    AddAdapter,
    Sleep,
    Wake,
    Pause,
    Resume,
    FlushCache,
    Rpc,
)
RPC_METHODS = ("checksum", "memory")
