"""Builds transformers' vision tower from a shard's tensors, and runs it on one image."""

import contextlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from shardline_core.images import decode_image
from shardline_workers.checkpoints.formats.checkpoint import dummy_checkpoint
from shardline_workers.checkpoints.tower import TOWER
from shardline_workers.models.multimodal import parse_config
from shardline_workers.models.specs.vision import Vision
from shardline_workers.vision.processor import open_processor
from shardline_workers.vision.tiling import Gate, PacedOps, TiledOps, use_one_thread

Embeddings = NDArray[np.float32]  # [rows, levels * hidden]

CPU = torch.device("cpu")


class Tower:
    """Holds a tower on one device. `tensors` has its weights on the host, as `read_tower` gives them.

    The constructor raises ValueError, with a clause, if they are not the ones that the config calls for.
    """

    def __init__(self, vision: Vision, tensors: dict[str, Tensor], device: torch.device = CPU) -> None:
        self._kind, self._device = vision.kind, device
        self._stream = None if device == CPU else torch.cuda.Stream(device)
        self._processor, self._model = open_processor(vision), _build_skeleton(vision)
        self._width = vision.levels * self._model.config.text_config.hidden_size
        state = {}
        for name, blank in self._model.state_dict().items():
            if (stored := tensors.get(f"model.{name}")) is None:
                raise ValueError(f"its checkpoint lacks the vision tower's tensor {name}")
            if stored.shape != _flat_shape(blank):
                raise ValueError(f"the vision tower's tensor {name} does not have the shape {list(blank.shape)}")
            # The code casts its input to the type of its first weights. `TiledOps` widens other matrices as it goes.
            module = self._model.get_submodule(name.rpartition(".")[0])
            narrow = isinstance(module, nn.Linear) and blank.ndim == 2 and "patch_embed" not in name
            state[name] = stored.view(blank.shape).to(device, None if narrow or device != CPU else torch.float32)
        _fill_derived_buffers(self._model, device)
        self._model.load_state_dict(state, assign=True)

    def embed(self, data: bytes, gate: Gate, threads: int) -> Embeddings:
        """Decodes an image file and embeds it. It takes over the calling thread, and pauses while `gate` is closed."""
        use_one_thread()
        gate.enter()
        inputs = self._processor(decode_image(data), return_tensors="pt")
        with torch.no_grad(), self._paced(gate, threads):
            parts = [self._embed_part(part) for part in self._parts(inputs)]
        embeddings: Embeddings = np.concatenate(parts)
        if embeddings.shape[1] != self._width:
            raise ValueError(f"the vision tower's rows have {embeddings.shape[1]} numbers, and not {self._width}")
        if not np.isfinite(embeddings).all():
            raise ArithmeticError("the vision tower's output was not finite")
        return embeddings

    def _parts(self, inputs: Any) -> list[list[Tensor]]:
        """Gives the arguments of each call of the tower. Leaving out padding, and taking tiles singly, saves memory."""
        pixels = inputs["pixel_values"]
        match self._kind:
            case "qwen":
                return [[pixels, inputs["image_grid_thw"]]]
            case "gemma3":
                return [[pixels]]
            case "gemma4":
                real = inputs["image_position_ids"][0, :, 0] >= 0
                return [[pixels[:, real], inputs["image_position_ids"][:, real]]]
            case "idefics3":
                return [[tile] for tile in pixels.split(1, dim=1)]

    def _embed_part(self, arguments: list[Tensor]) -> Embeddings:
        result = self._model.get_image_features(*(each.to(self._device) for each in arguments), return_dict=True)
        levels = [result.pooler_output, *(result.get("deepstack_features") or ())]
        rows = [level if isinstance(level, Tensor) else level[0] for level in levels]
        return torch.cat([level.reshape(-1, level.shape[-1]) for level in rows], dim=1).float().cpu().numpy()

    @contextlib.contextmanager
    def _paced(self, gate: Gate, threads: int) -> Iterator[None]:
        if self._device == CPU:
            with ThreadPoolExecutor(threads, "tower", use_one_thread) as pool, TiledOps(gate, pool, threads - 1):
                yield
        else:
            with torch.cuda.device(self._device), torch.cuda.stream(self._stream), PacedOps(gate):
                yield


def random_tensors(vision: Vision, dtype: torch.dtype) -> dict[str, Tensor]:
    """Makes a tower's weights for --load-format dummy."""
    blanks = {f"model.{name}": blank for name, blank in _build_skeleton(vision).state_dict().items()}
    shapes = {name: _flat_shape(blank)[: 1 + (blank.ndim > 1)] for name, blank in blanks.items()}
    random = dummy_checkpoint(shapes)
    tensors = {name: random.read(name, range(shape[0])).reshape(shape[0], -1) for name, shape in shapes.items()}
    limits = {
        name: torch.full((1, 1), -1e4 if name.endswith("_min") else 1e4) for name in blanks if not blanks[name].ndim
    }
    return {name: each.to(dtype).contiguous() for name, each in (tensors | limits).items()}


def _flat_shape(blank: Tensor) -> tuple[int, ...]:
    return (len(blank), blank[0].numel()) if blank.ndim else (1, 1)


def _build_skeleton(vision: Vision) -> Any:
    """Returns transformers' model on the meta device, with only the modules that embed an image."""
    from transformers import MODEL_MAPPING

    config = parse_config(vision.config)
    config._attn_implementation = "sdpa"
    for each in (config, config.text_config, config.vision_config):
        each.dtype = None  # with one, transformers changes torch's default for every thread while it builds
        each.return_dict, each.output_attentions, each.output_hidden_states = True, False, False
    config.vision_config.vision_use_head = False  # SigLIP's pooling head, whose output Gemma 3 never reads
    model_class: Any = MODEL_MAPPING[type(config)]
    with torch.device("meta"):
        model = model_class(config).eval().requires_grad_(False)
    for name, _ in list(model.named_children()):
        if not TOWER.fullmatch(f"{name}.weight"):
            setattr(model, name, None)
    return model


def _fill_derived_buffers(model: Any, device: torch.device) -> None:
    """Has transformers compute the buffers that no checkpoint stores, such as rotary frequencies."""
    for tower in model.children():
        for module in tower.modules():
            for name in module._non_persistent_buffers_set:
                setattr(module, name, torch.empty_like(getattr(module, name), device=device))
            if module._non_persistent_buffers_set:
                tower._init_weights(module)
