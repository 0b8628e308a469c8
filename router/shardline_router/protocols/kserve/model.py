"""Answers Triton's questions about the server and its models: names, readiness, metadata and config."""

from importlib.metadata import version

from msgspec import inspect
from msgspec.structs import fields

from shardline_core.errors import ApiError, quote
from shardline_core.served import ALIASES
from shardline_router.frontend import Frontend
from shardline_router.limits import MAX_SEQUENCES
from shardline_router.metrics.trace import current
from shardline_router.processing.request import check_task
from shardline_router.protocols.kserve.translation import Inputs
from shardline_router.protocols.validation import Json

VERSION = "1"

# Without the batch's dimension, as a config gives them.
OUTPUTS = {
    "text_output": ("BYTES", [-1]),
    "cum_log_probs": ("FP32", [-1]),
    "output_log_probs": ("FP32", [-1, -1]),
    "batch_index": ("INT32", [1]),
    "sequence_index": ("INT32", [1]),
    "num_input_tokens": ("INT32", [1]),
    "num_output_tokens": ("INT32", [1]),
}


def resolve(frontend: Frontend, name: str, version: str = "") -> str:
    """Returns the router's name for a model that a Triton client names, or raises a 404."""
    try:
        served = frontend.resolve(None if name in ALIASES and name not in frontend.deployments.names else name)
    except ApiError as error:
        error.message += f" {ALIASES[0]!r} also names the first."
        raise
    if version not in ("", VERSION):
        message = f"The model {quote(name)} has only version {VERSION}; got {quote(version)}."
        raise ApiError(404, "model_not_found", message)
    return served


def is_ready(frontend: Frontend, name: str = "", version: str = "") -> bool:
    """Says whether a model can answer, or with no name, whether the server can."""
    try:
        served = resolve(frontend, name, version)
        frontend.check_ready(name and served)
    except ApiError:
        return False
    return True


def repository_index(frontend: Frontend) -> list[Json]:
    index: list[Json] = [
        {"name": name, "version": VERSION, "state": "READY" if is_ready(frontend, name) else "UNAVAILABLE"}
        for name in dict.fromkeys([*ALIASES, *frontend.deployments.names])
    ]
    if trace := current.get():
        trace.model = ""  # it is about all of them, and not the last that it looked up
    return index


def check_generates(frontend: Frontend, name: str, version: str = "") -> None:
    """Refuses to describe the tensors of a model that embeds or reranks, since it takes none."""
    check_task(frontend.pick(served := resolve(frontend, name, version)), served, "generate")


def server_metadata() -> Json:
    extensions = ["generate", "binary_tensor_data", "model_configuration", "parameters"]
    return {"name": "shardline", "version": version("shardline"), "extensions": extensions}


def model_metadata(name: str) -> Json:
    def listed(tensors: dict[str, tuple[str, list[int]]]) -> list[Json]:
        return [{"name": name, "datatype": kind, "shape": [-1, *dims]} for name, (kind, dims) in tensors.items()]

    tensors = {"inputs": listed(_INPUTS), "outputs": listed(OUTPUTS)}
    return {"name": name, "versions": [VERSION], "platform": "ensemble"} | tensors


def model_config(name: str) -> Json:
    def listed(tensors: dict[str, tuple[str, list[int]]]) -> list[Json]:
        return [
            {"name": name, "data_type": f"TYPE_{kind.replace('BYTES', 'STRING')}", "dims": dims}
            for name, (kind, dims) in tensors.items()
        ]

    return {
        "name": name,
        "platform": "ensemble",
        "max_batch_size": MAX_SEQUENCES,
        "input": [each | {"optional": each["name"] != "text_input"} for each in listed(_INPUTS)],
        "output": listed(OUTPUTS),
        "model_transaction_policy": {"decoupled": True},
    }


def _as_tensor(name: str, kind: inspect.Type) -> tuple[str, list[int]]:
    """Returns the datatype and the dimensions that Triton lists for one field of `Inputs`."""
    kinds = kind.types if isinstance(kind, inspect.UnionType) else (kind,)
    datatype = "UINT64" if name.endswith("seed") else _DATATYPES[type(kinds[0])]
    return datatype, [-1 if isinstance(kinds[-1], inspect.VarTupleType) else 1]


_DATATYPES: dict[type, str] = {
    inspect.StrType: "BYTES",
    inspect.LiteralType: "BYTES",
    inspect.IntType: "INT32",
    inspect.FloatType: "FP32",
    inspect.BoolType: "BOOL",
}
_INPUTS = {each.name: _as_tensor(each.name, inspect.type_info(each.type)) for each in fields(Inputs)}
_INPUTS["beam_width"] = ("INT32", [1])  # which may only be 1
