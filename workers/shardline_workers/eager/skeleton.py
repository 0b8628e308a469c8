"""Builds a transformers model with no weights, and runs one so. All of it is local to the calling thread."""

import json
from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_any_only, tree_map_only

from shardline_workers.eager.attention import IMPLEMENTATION

FACTORIES = (torch.empty, torch.zeros, torch.ones, torch.rand, torch.randn)
LARGEST_ACTIVATION = 1 << 20  # in a trace of a few tokens. Anything larger is a view of a weight


def parse_config(model_class: str, config: str) -> Any:
    """Parses a multimodal config's text part alone, if that is what the class takes."""
    config_class = getattr(transformers, model_class).config_class
    values = config_class._decode_special_floats(json.loads(config))
    if isinstance(text := values.get("text_config"), dict) and "text_config" not in config_class.sub_configs:
        values = {"dtype": values.get("dtype")} | text
    return config_class(**values)


def build_skeleton(model_class: str, config: str, dtype: torch.dtype) -> tuple[Any, list[str]]:
    """Returns the model on the meta device, and the prefixes of its towers for images and audio."""
    parsed = parse_config(model_class, config)
    parsed._attn_implementation, parsed._experts_implementation = "eager", "eager"
    for each in (parsed, text := parsed.get_text_config()):
        each.dtype, each.return_dict, each.output_attentions, each.output_hidden_states = dtype, True, False, False
        each.output_router_logits = False
    with torch.device("meta"), _DefaultDtype(dtype):
        model = getattr(transformers, model_class)(parsed).eval().requires_grad_(False)
    towers: list[str] = []
    for name, module in list(model.named_modules()):
        is_tower = isinstance(module, transformers.PreTrainedModel) and type(module.config) not in map(
            type, (parsed, text)
        )
        if is_tower and not name.startswith(tuple(towers)):
            towers.append(f"{name}.")
    return model, towers


def drop_towers(model: Any, towers: list[str]) -> None:
    for name in towers:
        parent, _, child = name.removesuffix(".").rpartition(".")
        setattr(model.get_submodule(parent), child, None)


def use_attention(model: Any, implementation: str = IMPLEMENTATION) -> None:
    """Sets it on every module's config, since some models copy theirs for each layer."""
    for module in model.modules():
        if isinstance(config := getattr(module, "config", None), transformers.PreTrainedConfig):
            config._attn_implementation = implementation


class _DefaultDtype(TorchFunctionMode):
    """Does what torch.set_default_dtype does, without changing a model that is serving on another thread."""

    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype = dtype

    def __torch_function__(self, func: Callable[..., Any], types: object, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in FACTORIES and kwargs.get("dtype") is None:
            kwargs = kwargs | {"dtype": self._dtype}
        return func(*args, **kwargs)


class ZeroWeights(TorchFunctionMode):
    """Runs a skeleton as if its weights were zeros, in no time and no memory.

    An op on a weight only works out its shape. Activations are real, so code that branches on them still runs.
    """

    def __torch_function__(self, func: Callable[..., Any], types: object, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is Tensor.to and args[0].is_meta:  # nothing can be copied out of a weight, so it stays where it is
            return _real_if_small(args[0].to(func(torch.empty(0, dtype=args[0].dtype), *args[1:], **kwargs).dtype))
        if func is not Tensor.__getitem__ and tree_any_only(Tensor, lambda x: x.is_meta, (args, kwargs)):
            args, kwargs = tree_map_only(Tensor, lambda x: x.to("meta"), (args, kwargs))
        return tree_map_only(Tensor, _real_if_small, func(*args, **kwargs))


def _real_if_small(x: Tensor) -> Tensor:
    return torch.zeros(x.shape, dtype=x.dtype) if x.is_meta and x.numel() <= LARGEST_ACTIVATION else x
