"""Opens a pinned source as a checkpoint, and checks that it holds exactly the model's tensors."""

import contextlib
import re
import threading
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from shardline_core.errors import SetupError
from shardline_core.storage.file import PlainFile
from shardline_core.storage.location import Location
from shardline_core.storage.stores import open_store
from shardline_workers.checkpoints.formats.checkpoint import FLOAT_TYPES, Checkpoint, LazyTensor, dummy_checkpoint
from shardline_workers.checkpoints.formats.manifest import SCALES
from shardline_workers.checkpoints.formats.names import MTP, encoder_name, is_unused, model_name, mtp_name
from shardline_workers.checkpoints.formats.pickle_file import pickled_checkpoint
from shardline_workers.checkpoints.formats.safetensors_file import safetensors_checkpoint
from shardline_workers.checkpoints.formats.save_file import join_planes, saved_checkpoint
from shardline_workers.checkpoints.formats.tensor_stream import stream_checkpoint
from shardline_workers.checkpoints.formats.tensorizer_file import TensorizerFile, tensorized_checkpoint
from shardline_workers.checkpoints.formats.views import fused_parts, normalize_tensors, unstack_quantized
from shardline_workers.checkpoints.gguf.tensors import gguf_checkpoint
from shardline_workers.checkpoints.packed.layouts import Described, join_modules
from shardline_workers.checkpoints.schemes import Precision, Scheme
from shardline_workers.checkpoints.sources.hub import OnBytes
from shardline_workers.checkpoints.sources.pinned import Dummy, Folder, Gguf, HubModel, Save, Sent, Source, Tensorized
from shardline_workers.checkpoints.tower import tower_tensors
from shardline_workers.models.architecture import Architecture
from shardline_workers.models.layers import HEAD, TABLE, Layers, Linear

DERIVED = "rotary_emb.inv_freq"  # older checkpoints store what the config already says
WRAPPERS = re.compile(
    r"\A((_orig_mod|_fsdp_wrapped_module|module|pretrained_model|base_model\.model)\.)+"
    r"|(?<![^.])(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\."
)
# Generating never reads one of these.
TRAINING_HEAD = re.compile(r"(v_head|value_head|score|classifier|medusa_head|mtp|model\.mtp_layers)\..*")

# transformers holds these as buffers, or not at all, so they are not among a trainer's parameters.
UNTRAINED = re.compile(r"mtp\..*|.*\.(e_score_correction_bias|layer_scalar|(in|out)put_(min|max)|std_(bias|scale))")
UPDATE = "The update"

Stored = Folder | Gguf | Tensorized | Save | HubModel | Sent
Expected = dict[str, tuple[tuple[int, ...], tuple[str, ...]]]  # each tensor's shape and permitted dtypes


def open_checkpoint(
    source: Source,
    layers: Layers,
    cleanup: contextlib.ExitStack,
    on_bytes: OnBytes = lambda *_: None,
    stop: threading.Event | None = None,
    dtype: str = "float32",
) -> Checkpoint:
    """Opens a source with the model's tensor names. It can be read until `cleanup` closes or `stop` is set."""
    if isinstance(source, Dummy):
        return dummy_checkpoint({name: shape for name, (shape, _) in _expected(layers, Scheme("none"), ()).items()})
    checkpoint = read_index(source, layers.shard.architecture, cleanup, on_bytes, stop, dtype)
    _unwrap(checkpoint, layers.shard.architecture)
    table, head = f"{TABLE}.weight", f"{HEAD}.weight"
    if isinstance(source, Folder | HubModel) and source.packing:
        unstack_quantized(checkpoint, layers.shard.architecture)
        plain = _expected(layers, Scheme("none"), (head,))
        join_modules(checkpoint, source.packing, partial(_describe, plain, layers.shard.architecture))
        checkpoint.scheme = source.packing.scheme(layers.shard.architecture)
    normalize_tensors(checkpoint, layers.shard.architecture)
    tensors = checkpoint.tensors
    if layers.vocabulary.tied and table not in tensors and head in tensors:  # it may be stored under either name
        tensors[table] = tensors.pop(head)
    if isinstance(source, Sent):
        _keep_untrained(checkpoint, layers, partial(open_checkpoint, source.base, layers, cleanup, on_bytes, stop))
    scheme = checkpoint.scheme if checkpoint.scheme and not checkpoint.scheme.imported else Scheme("none")
    _check_tensors(checkpoint, _expected(layers, scheme, tuple(tensors)))
    for linear, precision in _matrices(layers, scheme, tuple(tensors)):
        for module in linear.outputs:
            if precision:
                join_planes(checkpoint, f"{module}.weight", precision.group)
    return checkpoint


def read_index(
    source: Stored,
    architecture: Architecture,
    cleanup: contextlib.ExitStack,
    on_bytes: OnBytes = lambda *_: None,
    stop: threading.Event | None = None,
    dtype: str = "float32",
) -> Checkpoint:
    """Opens a source with whatever tensors it has, and refuses it if it has changed since it was pinned.

    A trainer's values must also be finite in `dtype`.
    """
    if isinstance(source, Sent):
        return stream_checkpoint(UPDATE, source.open(cleanup, stop), dtype)
    if isinstance(source, HubModel):
        paths = source.fetch(on_bytes)
        store = cleanup.enter_context(open_store(Location(str(paths[0].parent), readers=source.readers), stop))
        files = [PlainFile(store, path.name, store.stat(path.name)) for path in paths]
        if source.gguf:
            return gguf_checkpoint(source.describe(), files, architecture)
        return safetensors_checkpoint(source.describe(), files, bool(source.packing))
    store = cleanup.enter_context(open_store(source.location, stop))
    if isinstance(source, Save):
        return saved_checkpoint(store, source.read_manifest(store), source.key, cleanup)
    files = [PlainFile(store, name, stat) for name, stat in source.stamps.check(store).items()]
    what = files[0].what if len(files) == 1 else source.describe()
    if isinstance(source, Folder) and source.pickled:
        folder = Path(source.location.base) if source.location.is_local else None
        return pickled_checkpoint(
            what, {file: folder and folder / stamp.name for file, stamp in zip(files, source.stamps.files, strict=True)}
        )
    if isinstance(source, Folder):
        return safetensors_checkpoint(what, files, bool(source.packing))
    if isinstance(source, Gguf):
        return gguf_checkpoint(what, files, architecture)
    opened = [cleanup.enter_context(contextlib.closing(TensorizerFile(file, source.key, True))) for file in files]
    return tensorized_checkpoint(what, opened, architecture)


def unused_tensors(source: Stored, architecture: Architecture) -> dict[str, LazyTensor]:
    """Lists the tensors of a source that text never reads. The source is closed again, so only their shapes serve."""
    with contextlib.ExitStack() as cleanup:
        _unwrap(checkpoint := read_index(source, architecture, cleanup), architecture)
    return checkpoint.unused


def has_mtp(source: Stored, architecture: Architecture) -> bool:
    """Tells whether a source has tensors for the architecture's MTP head. Of a hub model, an index is enough."""
    listed = source.indexed_tensors() if isinstance(source, HubModel) else None
    names = (mtp_name(WRAPPERS.sub("", each), architecture) for each in listed or unused_tensors(source, architecture))
    return any(name and name.startswith("mtp.eh_proj.") for name in names)


def _unwrap(checkpoint: Checkpoint, model: Architecture) -> None:
    """Undoes what a trainer does to tensors' names, drops its heads, and sets aside all that text never reads."""
    if any(".lora_A." in name or ".base_layer." in name for name in checkpoint.tensors):
        raise SetupError(
            f"{checkpoint.what} holds a LoRA adapter that was not merged. Save the result of PEFT's merge_and_unload, "
            "or save the adapter alone and add it to its base model."
        )
    tensors = {WRAPPERS.sub("", name): tensor for name, tensor in checkpoint.tensors.items()}
    if model.encoder:
        tensors = {encoder_name(name): tensor for name, tensor in tensors.items()}
    if len(tensors) < len(checkpoint.tensors):
        return  # a tensor is there under two names, and the check of the names reports one
    head = {name: tensors[name] for name in model.pooler.checkpoint_tensors if name in tensors} if model.pooler else {}
    if model.encoder:
        checkpoint.tensors = head | {name: tensor for name, tensor in tensors.items() if name.startswith("model.")}
        return
    tensors = {name: tensor for name, tensor in tensors.items() if MTP.match(name) or not TRAINING_HEAD.fullmatch(name)}
    if f"{TABLE.removeprefix('model.')}.weight" in tensors:  # it was saved from the base class, with no LM head
        tensors = {name if name.startswith(HEAD) else f"model.{name}": tensor for name, tensor in tensors.items()}
    checkpoint.unused = {name: tensor for name, tensor in tensors.items() if is_unused(name, model)}
    checkpoint.tensors = head | {name: tensor for name, tensor in tensors.items() if name not in checkpoint.unused}
    if model.mtp_layers:
        checkpoint.tensors |= {own: each for name, each in checkpoint.unused.items() if (own := mtp_name(name, model))}


def _keep_untrained(update: Checkpoint, layers: Layers, open_base: Callable[[], Checkpoint]) -> None:
    """Completes an update with the loaded model's buffers, MTP head and vision tower, where it has none of its own."""
    missing = _expected(layers, Scheme("none"), ()).keys() - update.tensors.keys()
    kept = list(filter(UNTRAINED.fullmatch, missing))
    vision, tower = layers.shard.architecture.vision, tower_tensors(update.unused)
    lacks_buffers = vision and vision.kind == "gemma4" and not any(map(UNTRAINED.fullmatch, tower))
    if kept or lacks_buffers or (vision and not tower):
        base = open_base()
        update.tensors |= {name: base.tensors[name] for name in kept}
        loaded = tower_tensors(base.unused)
        update.unused |= {
            name: loaded[name] for name in loaded.keys() - tower if not tower or UNTRAINED.fullmatch(name)
        }


def _describe(plain: Expected, model: Architecture, stored: str) -> Described | None:
    """Finds a module by its name in the checkpoint."""
    module = model_name(f"{stored}.").removesuffix(".")
    first = next(iter(fused_parts(module, model, 2**31)))
    shape, _ = plain.get(f"{first}.weight", ((), ()))
    return Described(shape[0], shape[1], f"{first}.bias" in plain) if len(shape) == 2 else None


def _matrices(layers: Layers, scheme: Scheme, stored: tuple[str, ...]) -> Iterator[tuple[Linear, Precision | None]]:
    """Yields each matrix that the checkpoint should hold, with its precision there."""
    yield layers.vocabulary.table, scheme.vocabulary
    if not layers.vocabulary.tied or f"{HEAD}.weight" in stored:
        yield layers.vocabulary.head, scheme.vocabulary
    for linear in layers.linears:
        yield linear, scheme.precision(linear.name, linear.precise)


def _expected(layers: Layers, scheme: Scheme, stored: tuple[str, ...]) -> Expected:
    expected: Expected = {vector.name: (vector.shape, FLOAT_TYPES) for vector in layers.vectors}
    for linear, precision in _matrices(layers, scheme, stored):
        for name, axis in linear.outputs.items():
            rows, columns = axis.size, linear.inputs.size
            expected[f"{name}.weight"] = ((rows, columns), FLOAT_TYPES)
            if precision:
                dtype = "float8_e4m3fn" if precision.floating else f"int{precision.bits}"
                expected[f"{name}.weight"] = ((rows, columns), (dtype,))
                expected[f"{name}.weight{SCALES}"] = ((rows, -(-columns // precision.group)), ("float16",))
            if linear.biased:
                expected[f"{name}.bias"] = ((rows,), FLOAT_TYPES)
    return expected


def _check_tensors(checkpoint: Checkpoint, expected: Expected) -> None:
    what, found = checkpoint.what, checkpoint.tensors
    if missing := [name for name in expected if name not in found]:
        raise SetupError(f"{what} lacks the tensor {_some(missing)}, which its config calls for.")
    if extra := [name for name in found if name not in expected and not name.endswith(DERIVED)]:
        raise SetupError(f"{what} has the tensor {_some(extra)}, which its config has no place for.")
    for name, (shape, dtypes) in expected.items():
        if found[name].shape != shape:
            raise SetupError(
                f"{what}: the tensor {name} has the shape {list(found[name].shape)}; "
                f"the config calls for {list(shape)}."
            )
        if found[name].dtype not in dtypes and not found[name].quantized:
            raise SetupError(f"{what}: the tensor {name} is {found[name].dtype}; it must be {' or '.join(dtypes)}.")


def _some(names: list[str]) -> str:
    name = ascii(names[0][:200])[1:-1]
    return name if len(names) == 1 else f"{name} (and {len(names) - 1} more)"
